"""Cases that stand on single lines, among others: scripts, the logs of libraries, and tables."""
