"""What is known of models: inferred of any denoiser, declared for a few, and written out for the families."""
