"""Searches for settings: population-based training, and the methods that spend a budget."""
