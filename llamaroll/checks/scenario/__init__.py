"""Scenarios: their steps, their file format, and the built-in suite."""
