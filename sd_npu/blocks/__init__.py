"""The parts that fused blocks are made of, and the binding of a stock block's modules to them."""
