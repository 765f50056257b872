"""Parts of single benchmarks: the sides that they compare, their faults and their checks."""
