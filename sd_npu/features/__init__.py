"""The options that work on any denoiser. Each is a `Feature`, and knows nothing of the others."""
