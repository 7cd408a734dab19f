"""What the machine has: CPUs, memory, BLAS and GPUs."""
