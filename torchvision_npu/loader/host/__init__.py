"""Batches that the host engine fills."""
