"""Kernels in C for x86-64 CPUs. They are optional: without a compiler, torch's operators do the same work."""
