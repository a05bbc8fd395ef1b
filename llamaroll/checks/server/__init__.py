"""Checks that drive a real llama-server over HTTP."""
