"""Deriving the settings that a request leaves out, from its tasks and its model."""
