"""All trajectories that the mesh holds. This code blocks, and runs in threads."""
