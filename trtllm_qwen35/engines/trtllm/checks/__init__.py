"""Checks for several of the engines on TensorRT-LLM."""
