"""Reading what other programs have logged, as rows with `messages` in OpenAI's form."""
