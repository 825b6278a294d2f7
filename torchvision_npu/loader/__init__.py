"""A batch's whole way, from a DataLoader's `collate_fn` to the training loop."""
