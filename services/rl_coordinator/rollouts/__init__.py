"""Rollouts of users' agents: their states in the database, and their queue."""
