"""Task files, splits and trajectories."""
