"""Building the files of a repository."""
