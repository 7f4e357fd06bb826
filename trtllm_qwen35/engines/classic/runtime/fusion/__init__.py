"""Decides, on the user's GPU, which of the fused kernels a model uses."""
