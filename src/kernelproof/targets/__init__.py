"""Chips as data, and what the machine has: CPUs, memory, BLAS and GPUs."""
