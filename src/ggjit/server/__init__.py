"""The HTTP server. Every module but `settings` needs the `server` extra."""
