"""Keeps what the model remembers of each sequence, and takes it back exactly."""
