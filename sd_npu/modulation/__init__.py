"""Keeps the projections of the timestep off the device."""
