"""Running a user's own agent on the mesh's rollouts. It needs only the base install."""
