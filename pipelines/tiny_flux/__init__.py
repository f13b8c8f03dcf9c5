"""Training of the bundled toy model: `python -m pipelines.tiny_flux.train --help`."""
