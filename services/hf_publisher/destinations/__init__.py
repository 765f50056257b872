"""Where repositories are written: the Hub, or a local folder."""
