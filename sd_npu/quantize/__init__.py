"""Int8 linear layers."""
