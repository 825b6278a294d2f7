"""The only code that knows the internals of torchvision and of DataLoader. `table.py` lists every patch."""
