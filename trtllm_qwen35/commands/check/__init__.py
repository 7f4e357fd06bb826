"""`check`: will this work, and if not, the fix. Imports neither torch nor the host."""
