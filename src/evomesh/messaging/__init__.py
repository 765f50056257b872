"""NATS and JetStream: delivery at least once, with effects once."""
