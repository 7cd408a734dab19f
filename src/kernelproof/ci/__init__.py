"""What a job needs of the CI system around it."""
