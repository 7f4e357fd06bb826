"""Probes and adapters for Transformers and the host. They test for symbols, never for versions."""
