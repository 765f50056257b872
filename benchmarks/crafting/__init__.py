"""TextCraft for the benchmark: a server, and a teacher."""
