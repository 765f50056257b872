"""A model as the scorer."""
