"""An image, a tensor and a batch that record steps, and run them only when pixels are needed."""
