"""Turns fused functions into compiled graphs."""
