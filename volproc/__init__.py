"""Count and measure objects in whole-organ microscopy, block by block."""
