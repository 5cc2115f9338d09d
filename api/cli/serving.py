"""What `serve` and `batch` share."""

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from ...convert import model_name
from ...model import Config
from ...serve import Served
from ..loading import load
from .common import cache_options, load_model


def served_name(args: Namespace) -> str:
    return getattr(args, "name", None) or short_name(args.model)


def open_served(args: Namespace) -> Served:
    defaults = cache_options(args)
    runtime = load_model(args).runtime
    if defaults:
        runtime.set_defaults(defaults)
    return Served(served_name(args), runtime)


def open_beside(
    source: str | None, args: Namespace, require: Callable[[Config, str], None], task: str
) -> Served | None:
    """An embedder or a reranker, on the main model's device. The other flags apply only to the main model."""
    if source is None:
        return None
    lm = load(source, args.device, args.dtype)
    require(lm.model.config, f"{task} ({short_name(source)})")
    return Served(short_name(source), lm.runtime)


def short_name(source: str) -> str:
    """Without the folders, which are no business of a client's."""
    path = Path(os.path.expanduser(source))
    return model_name(path) if os.path.exists(path) else source
