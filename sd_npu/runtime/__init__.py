"""How a patched module runs: as a fused block, a traced graph, a whole model or a single layer."""
