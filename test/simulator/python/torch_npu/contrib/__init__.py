"""Opt-in parts of torch_npu."""
