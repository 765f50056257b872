"""Sampling on a vLLM server, which holds each version of the adapter under a name of its own."""
