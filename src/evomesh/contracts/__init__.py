"""What processes send to each other: events, and typed requests and replies."""
