"""Triton kernels for the work between a decode step's matrix products.

Each function is one launch. Its `plain_` twin states the same arithmetic in torch, and tests compare the two.
"""
