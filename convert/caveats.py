"""Warnings about a conversion or a load that goes ahead despite a problem."""

import warnings


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
