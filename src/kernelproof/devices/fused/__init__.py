"""The fast way on a GPU: elementwise functions and tasks, compiled at run time to one launch each."""
