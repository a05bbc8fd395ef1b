"""Shows that each patch is needed, and that each planted fault is caught."""
