"""`offload_modulation`: the blocks' projections of the timestep keep their weights on the host."""
