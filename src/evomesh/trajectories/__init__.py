"""Episodes as data: one row shape, and the files that it is read from and written to."""
