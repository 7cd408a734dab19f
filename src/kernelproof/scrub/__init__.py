"""The filter that makes a log fit to publish."""
