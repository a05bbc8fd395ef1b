"""The Python interface. The `llamaroll` package exports its public names."""
