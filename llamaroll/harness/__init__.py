"""The processes that checks and benchmarks run: workers that load a library, RPC servers and llama-server."""
