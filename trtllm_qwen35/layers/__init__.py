"""Modules that keep quantized weights packed, for every backend."""
