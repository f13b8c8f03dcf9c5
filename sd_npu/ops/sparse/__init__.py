"""Sparse attention: the blocks that matter are computed exactly, and the rest through the means of their keys."""
