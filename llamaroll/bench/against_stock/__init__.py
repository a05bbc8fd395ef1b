"""Our llama-server against stock's, with its default flags and with those of `serve`."""
