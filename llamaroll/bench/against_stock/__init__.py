"""Our llama-server against stock's, both with their default flags."""
