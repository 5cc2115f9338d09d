"""The HTTP server and batch jobs. Start at app.py for the one, and at batch.py for the other."""

from .served import Served

__all__ = ["Served"]
