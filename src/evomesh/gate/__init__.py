"""Significance tests between two models, and error analysis of a test."""
