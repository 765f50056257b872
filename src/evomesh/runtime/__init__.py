"""What every process of the mesh is made of: a connection, background loops, `/healthz` and `/metrics`."""
