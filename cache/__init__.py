"""The paged KV cache: allocated in pages, shared in cells. docs/guides/cache.md has the drawing.

Other folders use only these names.
"""

from .access import KeysAndValues
from .engine_cache import EngineCache
from .inspection import PoolUsage, Usage
from .kv_cache import Integers, KVCache, Snapshot, sequence_id
from .layout import Layout, PoolSpec
from .plan import CachePlan, NewTokens, PoolPlan
from .policies.parsing import as_policy
from .policies.policy import CachedLayer, CachePolicy
from .policies.published import H2O, SnapKV, StreamingLLM
from .state import State, has_policy_pools, saved_sequence_ids
from .storage import CACHE_TYPES, require_support

__all__ = [
    "CACHE_TYPES",
    "H2O",
    "CachePlan",
    "CachePolicy",
    "CachedLayer",
    "EngineCache",
    "Integers",
    "KVCache",
    "KeysAndValues",
    "Layout",
    "NewTokens",
    "PoolPlan",
    "PoolSpec",
    "PoolUsage",
    "SnapKV",
    "Snapshot",
    "State",
    "StreamingLLM",
    "Usage",
    "as_policy",
    "has_policy_pools",
    "require_support",
    "saved_sequence_ids",
    "sequence_id",
]
