"""Measurements: the benchmark and image metrics."""
