"""Kernels for CPU tensors, with torch's arithmetic."""
