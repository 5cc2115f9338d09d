"""The paged KV cache: allocated in pages, shared in cells. docs/guides/cache.md has the drawing.

Other folders use only these names.
"""

from .engine_cache import EngineCache
from .inspection import PoolUsage, Usage
from .kv_cache import KVCache, Snapshot, sequence_id
from .layout import Layout, PoolSpec
from .plan import CachePlan, PoolPlan
from .state import State, saved_sequence_ids
from .storage import CACHE_TYPES, require_support

__all__ = [
    "CACHE_TYPES",
    "CachePlan",
    "EngineCache",
    "KVCache",
    "Layout",
    "PoolPlan",
    "PoolSpec",
    "PoolUsage",
    "Snapshot",
    "State",
    "Usage",
    "require_support",
    "saved_sequence_ids",
    "sequence_id",
]
