"""Makes a source tree from a pinned release and a series of patches."""
