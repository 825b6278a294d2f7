"""Test helpers under the names that torch_npu gives them."""
