"""Automatic prompt optimisation (APO)."""
