"""libllama behind one door: everything above this package gets Python values."""
