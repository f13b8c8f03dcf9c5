"""Step caching: on some steps the transformer does not run, and its output is forecast from earlier ones."""
