"""`serve`: the check before a start, and the choice of engine."""
