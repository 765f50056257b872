"""Running someone's own agent on the mesh's rollouts. It needs no torch."""
