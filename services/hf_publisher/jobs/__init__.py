"""The queue of publications."""
