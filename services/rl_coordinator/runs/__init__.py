"""Accepting runs, their states, and their files."""
