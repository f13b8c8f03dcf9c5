"""The OpenAI-compatible API, on FastAPI. It needs the `serve` extra."""
