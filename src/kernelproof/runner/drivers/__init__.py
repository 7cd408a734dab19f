"""One driver for each kind of suite. `runner/driver.py` says what a driver must do."""
