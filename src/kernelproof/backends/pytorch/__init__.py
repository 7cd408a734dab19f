"""PyTorch, eager or compiled, on the CPU, CUDA or ROCm."""
