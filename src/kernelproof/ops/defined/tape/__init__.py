"""Record the steps that a reference takes, take them again in fp64, and find what they read and carry."""
