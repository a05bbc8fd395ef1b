"""The GGUF models that the checks and the benchmarks run."""
