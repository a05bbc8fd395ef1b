"""Turning a scenario into a C program for a bug report."""
