"""`quantize`: the blocks' linear layers keep their weights in a smaller format."""
