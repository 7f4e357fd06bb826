"""The part of the embedded engine that needs torch."""
