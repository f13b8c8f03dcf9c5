"""The Gradio app: stock and accelerated, side by side. `sd-npu demo` starts it."""
