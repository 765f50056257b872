"""The dashboard: its files, and the routes that only it uses."""
