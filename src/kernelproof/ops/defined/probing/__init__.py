"""Try a reference at small sizes on the CPU, to learn its outputs, its free axes and its pools."""
