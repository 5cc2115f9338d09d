"""The paged KV cache: allocated in pages, shared in cells. docs/cache.md has the drawing.

Other folders use only these names.
"""

from .engine_cache import EngineCache
from .inspection import PoolUsage, Usage
from .kv_cache import KVCache, Snapshot, sequence_id
from .layout import Layout, PoolSpec
from .state import State, saved_sequence_ids
from .step import Plan, PoolPlan

__all__ = [
    "EngineCache",
    "KVCache",
    "Layout",
    "Plan",
    "PoolPlan",
    "PoolSpec",
    "PoolUsage",
    "Snapshot",
    "State",
    "Usage",
    "saved_sequence_ids",
    "sequence_id",
]
