"""All that relies on the internals of diffusers, accelerate and PEFT, so that a new release is met in one place."""
