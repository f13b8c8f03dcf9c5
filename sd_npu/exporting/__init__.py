"""Compiles ahead of time into a folder, and loads that into a model."""
