"""The two sides of `./run bench rollouts`."""
