"""Batches that a device may build: `place`, `plan` and `pack` in a worker, then `run` or `unpack`."""
