"""The Environment API, the built-in environments, and clients of environment servers."""
