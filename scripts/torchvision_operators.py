"""Lets torchvision be imported beside a build of torch that its compiled part does not fit, such as the CPU's.

It would fail for want of two operators, which nothing here uses, and take transformers' Gemma 3n down with it.
"""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

_found = find_spec("torchvision")
if _found and _found.origin:
    for _compiled in Path(_found.origin).parent.glob("_C.*"):
        with suppress(OSError):
            torch.ops.load_library(str(_compiled))
    for _name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, _name):
            torch.library.define(f"torchvision::{_name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
