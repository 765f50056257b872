"""The OpenAI-compatible endpoint. The coordinator checks and relays each call, and a worker answers it."""
