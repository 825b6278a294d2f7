"""The video backend of this process."""

is_npu = False
