"""Task files, splits, trajectories, and the file formats that hold them."""
