"""Alembic runs this file. `Database.migrate` supplies the connection and the owner's table prefix."""

from alembic import context

options = context.config.attributes
context.configure(connection=options["connection"], version_table=options["version_table"])
context.run_migrations()
