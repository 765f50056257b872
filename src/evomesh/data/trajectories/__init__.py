"""The stored form of an episode, and its import and export."""
