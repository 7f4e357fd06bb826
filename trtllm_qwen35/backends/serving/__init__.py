"""What the OpenAI server of a classic host needs for this family, on both of its backends."""
