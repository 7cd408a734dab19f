"""Layer, RMS, group and batch norm."""
