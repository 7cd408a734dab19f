"""Number formats, intervals, and arrays described without their data."""
