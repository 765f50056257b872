"""NATS, the database, the artifact store, and the shell of a service."""
