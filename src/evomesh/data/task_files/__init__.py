"""Reading a file of tasks as people save it. Start at `reading.read_tasks`."""
