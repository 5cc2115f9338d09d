"""The guard of Triton's kernels. The back end and the modules that it imports at its first launch share it."""

from ..gpu.guard import Guard

NAME = "triton"
GUARD = Guard(NAME)
