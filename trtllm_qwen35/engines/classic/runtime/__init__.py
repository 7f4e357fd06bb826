"""Qwen3.5 on the PyTorch backend of a classic host, as that host's own Qwen3-Next."""

from ....activation import register

# A worker meets our classes first when it unpickles the host's table of models, and that table
# is all that it is sent. So importing any of them must register everything.
register()
