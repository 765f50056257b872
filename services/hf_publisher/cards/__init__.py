"""Model cards and dataset cards."""
