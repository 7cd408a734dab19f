"""Any operation, by its PyTorch reference. Its modules load torch, so others import them late."""
