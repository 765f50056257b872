"""The inference server: it serves runs and champions, whatever the workers do."""
