"""cuSPARSELt, called directly. It shares the description of a GEMM, and the kernel that launches one, with `blaslt`."""
