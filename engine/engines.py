"""The engines of one loaded model, each made at its first use."""

import threading

import torch

from ..model import Backbone
from ..text import Tokenizer
from .engine import Engine


class Engines:
    def __init__(self, capacity: int, cache_dtype: torch.dtype) -> None:
        self._capacity, self.cache_dtype = capacity, cache_dtype
        self._by_role: dict[str, Engine] = {}  # a model that drafts for itself needs a second one
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return Engines, (self._capacity, self.cache_dtype)

    def unused_copy(self) -> "Engines":
        return Engines(self._capacity, self.cache_dtype)

    def get(self, role: str, model: Backbone, tokenizer: Tokenizer) -> Engine:
        with self._lock:
            engine = self._by_role.get(role)
            is_stale = engine and (engine.model, engine.config, engine.device) != (model, model.config, model.device)
            if engine is None or is_stale:
                engine = self._by_role[role] = Engine(model, tokenizer, self._capacity, self.cache_dtype)
            return engine

    def forget(self) -> None:
        """Drops every computed prefix."""
        for engine in list(self._by_role.values()):
            engine.forget()

    def clear(self) -> None:
        self._by_role = {}
