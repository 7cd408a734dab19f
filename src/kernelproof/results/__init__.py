"""Outcomes, and the run folder that records them."""
