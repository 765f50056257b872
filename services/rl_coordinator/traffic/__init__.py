"""Recorded calls to champions, and the feedback on them."""
