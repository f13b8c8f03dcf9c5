"""`cache`: on some steps the denoiser does not run, and its output is forecast from earlier ones."""
