"""The Python client of a mesh, and the runner of a user's own agent. They need only the base install."""
