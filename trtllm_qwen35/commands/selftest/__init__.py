"""`selftest`: proves an installation on the bundled example model."""
