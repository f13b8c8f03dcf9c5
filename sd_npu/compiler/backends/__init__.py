"""What compiles and runs a fused graph: Inductor, TorchAir's GE, or aclgraph replay."""
