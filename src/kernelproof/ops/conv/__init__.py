"""Convolution in one to three dimensions, plain and transposed."""
