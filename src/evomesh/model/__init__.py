"""Loading a model, rendering chats as tokens, and sampling."""
