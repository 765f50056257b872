"""OpenAI's chat format: requests, responses, reasoning and tool calls."""
