"""Rollouts of outside agents: their record, their queue, and the endpoint through which they reach the model."""
