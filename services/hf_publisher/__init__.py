"""The hf-publisher: it decides what of a completed run deserves publishing, and publishes it."""
