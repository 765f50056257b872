"""What the services, the workers and the runners ask of one another. It changes with them."""
