"""Problems, suites and files in; cases out. Nothing here runs a kernel."""
