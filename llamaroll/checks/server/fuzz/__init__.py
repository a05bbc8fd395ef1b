"""A fuzzer for llama-server.

A run is a series of episodes. An episode starts a server with random settings and sends it waves of requests. The
requests of one wave run at the same time, and the next wave waits for their answers. A plain server that caches nothing
answers each prompt too, and the two must agree.
"""
