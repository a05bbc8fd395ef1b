"""Turns logits into text: the loop, the choice of each token, drafts and backtracking."""
