"""Reading a file of tasks as people save it."""
