"""`kernelproof run` with a job file: a whole lane, from the SDK to the report."""
