"""What a check takes from a defined problem: its samples, the call of its kernel, and the causes of a failure."""
