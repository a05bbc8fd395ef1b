"""Exact rollback for recurrent and hybrid models in llama.cpp.

The supported interface is the command line. The modules below are internal.
"""
