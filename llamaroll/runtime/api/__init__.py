"""The documented classes, which check their arguments and hand the work to `generate` and `memory`."""
