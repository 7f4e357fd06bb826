"""Prefix reuse on the host's block tree: a prompt starts where it has both its blocks and a snapshot."""
