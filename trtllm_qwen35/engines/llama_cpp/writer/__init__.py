"""Writes a checkpoint as the GGUF files that llama.cpp serves.

Importing torch takes longer than copying a small model, so only a weight that must be decoded does it.
"""
