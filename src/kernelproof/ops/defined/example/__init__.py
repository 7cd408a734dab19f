"""Make a definition from the arguments of one call."""
