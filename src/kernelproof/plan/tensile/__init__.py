"""TensileLite's test configs."""
