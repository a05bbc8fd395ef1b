"""Time the ways of rolling back, side by side."""
