"""hipBLASLt's test YAML, which its sibling libraries share."""
