"""One supervisor, and one driver for each kind of suite."""
