"""The CPU back end: C kernels for each instruction set, and replay as a list of native calls."""
