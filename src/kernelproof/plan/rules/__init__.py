"""One language for what is expected of a test, in any kind of suite. docs/reference/rules.md describes it."""
