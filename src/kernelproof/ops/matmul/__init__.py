"""D = alpha·A·B + beta·C."""
