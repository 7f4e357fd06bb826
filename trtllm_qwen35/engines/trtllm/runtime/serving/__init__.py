"""Our API in the server of a classic host, on both of its backends."""
