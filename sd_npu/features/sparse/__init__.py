"""`attention="sparse"`: long self-attention computes some blocks exactly, and approximates the rest."""
