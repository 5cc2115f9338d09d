"""The paged KV cache: allocated in pages, shared in cells. docs/cache.md has the drawing."""

from .inspection import PoolUsage, Usage
from .kv_cache import KVCache, Snapshot
from .layout import Layout

__all__ = ["KVCache", "Layout", "PoolUsage", "Snapshot", "Usage"]
