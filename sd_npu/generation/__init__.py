"""Runs one request on a loaded pipeline, and reads and writes its files."""
