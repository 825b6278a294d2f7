"""Kernels for CPU tensors, with torchvision's tensor meaning."""
