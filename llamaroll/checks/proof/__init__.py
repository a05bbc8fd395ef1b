"""Showing that each patch is needed."""
