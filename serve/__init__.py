"""The HTTP server, which starts at app.py, and batch jobs, which start at batch.py."""

from .served import Served

__all__ = ["Served"]
