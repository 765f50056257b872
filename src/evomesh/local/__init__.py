"""A whole mesh on this machine: the broker and every process, on loopback."""
