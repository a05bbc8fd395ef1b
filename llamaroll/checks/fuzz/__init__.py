"""Random scenarios, and shrinking those that fail."""
