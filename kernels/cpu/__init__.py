"""The CPU back end: C kernels for each instruction set."""
