"""Detection in overlapping tiles, for frames in which objects are too small for the model."""
