"""Prepares each fix to stock llama.cpp for a person to submit, with a test in llama.cpp's own harness."""
