"""OpenAI's chat completions: reading a request, writing its response, and asking an outside server."""
