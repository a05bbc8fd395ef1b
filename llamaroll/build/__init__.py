"""From a source tree to a cached, relocatable folder of libraries, headers and tools."""
