"""The Python interface. What is public in here is exported by the package itself."""
