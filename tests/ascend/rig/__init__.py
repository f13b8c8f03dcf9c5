"""The real torch_npu wheel with no card. See docs/testing.md."""
