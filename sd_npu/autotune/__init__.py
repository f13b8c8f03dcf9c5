"""Times kernels and graphs on the user's own device, and remembers the fastest."""
