"""Installs the fused blocks on a model, checks them, reports on them, and takes them off again."""
