"""Folders of quantised models: their format, and how they are saved, converted to and loaded."""
