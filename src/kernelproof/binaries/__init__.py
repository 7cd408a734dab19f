"""Read, audit, compare and compile GPU code objects, with no GPU and no vendor's runtime."""
