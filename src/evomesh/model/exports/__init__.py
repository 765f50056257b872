"""A trained model for other runtimes: a full folder, GGUF files, and Modelfiles for Ollama."""
