"""The shapes that users' models run: BOO and MIOpenDriver commands, and PyTorch's profiler traces."""
