"""Our model on the PyTorch backend of a classic host."""
