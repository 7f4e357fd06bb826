"""The OpenAI API of the embedded server."""
