"""A run is a stretch of row-wise operations that a GPU does in one kernel, whose source is made from their formulas."""
