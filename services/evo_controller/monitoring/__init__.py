"""Fitness, and the decision to retrain."""
