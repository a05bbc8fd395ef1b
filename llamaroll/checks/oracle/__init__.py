"""What the right answer is, and which verdict a run gets."""
