"""Where state lives: a database for each service, and one artifact store for all."""
