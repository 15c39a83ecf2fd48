"""Reading sources, and reading and writing stores, tables and annotations."""
