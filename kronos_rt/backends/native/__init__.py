"""A native export's folder, and its C library as Python sees it. `verify` and `bench` call the library through this."""

LIBRARY = "lib/libkronos_rt.so"
