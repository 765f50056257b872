"""Rollouts of outside agents: their record and their queue."""
