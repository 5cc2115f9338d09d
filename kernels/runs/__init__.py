"""Another name for `jit.rowwise`, which version 0.1 documented."""
