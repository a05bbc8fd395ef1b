"""Reports of results, both for people and for programs to read."""
