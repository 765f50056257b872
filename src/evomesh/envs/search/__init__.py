"""The built-in search environment."""
