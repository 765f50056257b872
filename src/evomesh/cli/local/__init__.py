"""Running the whole mesh on one machine."""
