"""What `serve` and `batch` share."""

import os
from argparse import Namespace
from pathlib import Path

from ...convert import model_name
from ...serve import Served
from .common import load_model


def served_name(args: Namespace) -> str:
    """Without the folders, which are no business of a client's."""
    path = Path(os.path.expanduser(args.model))
    return getattr(args, "name", None) or (model_name(path) if os.path.exists(path) else args.model)


def open_served(args: Namespace) -> Served:
    lm = load_model(args)
    return Served(served_name(args), lm._engine(), lm._reader, lm._options, lm._towers.may_have)
