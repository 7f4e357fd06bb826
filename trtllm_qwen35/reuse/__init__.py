"""Prefix reuse: where a prompt's recurrent state is worth keeping, and which snapshots are held."""
