"""Compares servers on rows of work. `--against-stock`, `--checkpoint-cost` and `--end-to-end` each choose some rows."""
