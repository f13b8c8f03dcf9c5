"""From a model's name and a request to pixels: what the commands and the demo share."""
