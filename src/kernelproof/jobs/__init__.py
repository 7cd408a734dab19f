"""A job file and its steps: a whole lane from the SDK to the report, and what it needs of the CI system."""
