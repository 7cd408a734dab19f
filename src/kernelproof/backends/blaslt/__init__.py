"""Libraries with the API of cuBLASLt, called directly. Only `cublas.py` is particular to one vendor."""
