"""Events and requests over NATS, with an inbox and an outbox."""
