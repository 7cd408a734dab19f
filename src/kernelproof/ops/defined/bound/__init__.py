"""Estimate how far a correct kernel may be from the fp64 result, by noisy runs of the reference's tape."""
