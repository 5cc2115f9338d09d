"""Runs requests over the cache: generating, scoring and embedding. Start at engine.py."""
