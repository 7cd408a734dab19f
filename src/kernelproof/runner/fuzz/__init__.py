"""`kernelproof fuzz`: check the problems that a search draws, and turn their failures into findings."""
