"""Running scenarios on a library, in child processes."""
