"""From a pinned release and a series of patches to a source tree."""
