"""Compiles a source tree into a cached, relocatable folder of libraries, headers and tools."""
