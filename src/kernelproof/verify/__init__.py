"""Check one kernel on one problem."""
