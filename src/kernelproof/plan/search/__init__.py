"""Draw problems from the schemas of operations, and steer towards those that have not been tried."""
