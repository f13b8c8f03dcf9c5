"""`sd-npu serve`: the HTTP routes, and the workers behind them."""
