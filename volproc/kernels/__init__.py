"""Plain functions on arrays: NumPy in, NumPy out."""
