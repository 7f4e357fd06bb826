"""The host's options: its YAML file, its keys, and their values."""
