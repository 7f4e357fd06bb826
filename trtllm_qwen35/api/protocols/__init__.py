"""One module for each generating route: its request's fields, and the shape of its reply."""
