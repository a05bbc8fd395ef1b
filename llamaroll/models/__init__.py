"""GGUF models to check with."""
