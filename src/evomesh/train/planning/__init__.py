"""Deriving the settings that a request leaves out. It needs no weights."""
