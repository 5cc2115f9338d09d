"""Warnings about a result that is written all the same."""

import warnings


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
