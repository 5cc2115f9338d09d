"""A LoRA adapter in memory, from and to either form."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import FileAccessError, InvalidArgument
from ..text.files import user_path
from .checkpoint import Checkpoint, Factors
from .lora import with_updates
from .lora_gguf import read_gguf_adapter, write_gguf_adapter
from .lora_peft import SETTINGS, WEIGHTS, read_peft, write_peft
from .side_files import ADAPTER, check_replaceable, exists

FilePath = str | os.PathLike[str]


class Adapter:
    """Changes each matrix W in `factors`, which go by module path, to W + (alpha / rank) B A."""

    @torch.inference_mode(False)  # or it could never be trained
    def __init__(
        self, factors: Mapping[str, Factors], alpha: float, base: Checkpoint, device: torch.device | None = None
    ) -> None:
        def own(factor: Tensor) -> Tensor:
            return nn.Parameter(torch.empty(factor.shape, dtype=torch.float32, device=device).copy_(factor.detach()))

        self.factors = {module: Factors(own(a), own(b)) for module, (a, b) in factors.items()}
        self._alpha = alpha
        self._config, self._base_name, self._multimodal = base.config, _peft_name(base), base.multimodal

    @property
    def alpha(self) -> float:
        return self._alpha

    def __repr__(self) -> str:
        ranks = "/".join(map(str, sorted({len(a) for a, _ in self.factors.values()})))
        count = sum(parameter.numel() for parameter in self.parameters())
        return f"Adapter(rank {ranks}, alpha {self.alpha:g}, {len(self.factors)} matrices, {count:,} parameters)"

    def parameters(self) -> list[Tensor]:
        return [factor for pair in self.factors.values() for factor in pair]

    def save(self, path: FilePath, *, multimodal: bool | None = None, force: bool = False) -> Path:
        """Writes a file for llama.cpp if `path` ends in .gguf, and otherwise a PEFT folder.

        multimodal: name the modules as in Google's multimodal checkpoints. By default, as in the loaded model.
        """
        dest = adapter_destination(path, force)
        if is_gguf_name(dest):
            write_gguf_adapter(dest, self._config, self.factors, self.alpha)
        else:
            multimodal = self._multimodal if multimodal is None else multimodal
            write_peft(dest, self.factors, self.alpha, self._base_name, multimodal)
        return dest


def read_adapter(source: FilePath, base: Checkpoint, device: torch.device | None = None) -> Adapter:
    """A PEFT folder, either file in it, or a GGUF adapter."""
    path = user_path(source)
    if path.name in (SETTINGS, WEIGHTS):
        path = path.parent
    factors, alpha = (read_peft if path.is_dir() else read_gguf_adapter)(path, base.config)
    return Adapter(factors, alpha, base, device)


def merged(checkpoint: Checkpoint, adapter: Adapter, scale: float) -> Checkpoint:
    updates = [(name, Factors(a, b * (scale * adapter.alpha / len(a)))) for name, (a, b) in adapter.factors.items()]
    return with_updates(checkpoint, updates)


def is_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def adapter_destination(given: FilePath, force: bool) -> Path:
    path = user_path(given)
    if not os.fspath(given) or path.suffix == ".safetensors":
        raise InvalidArgument(f"{str(given)!r}: name a folder for a PEFT adapter, or a file ending in .gguf")
    if is_gguf_name(path):
        check_replaceable(path, ADAPTER, force)
    elif path.exists() and not path.is_dir():
        raise FileAccessError(f"cannot write {path}: it is not a folder, and does not end in .gguf")
    elif not force and (path / SETTINGS).exists():
        raise exists(path / SETTINGS)
    return path


def _peft_name(base: Checkpoint) -> str | None:
    """What PEFT can load the base model by."""
    path = base.path.absolute()
    if base.format == "GGUF":
        return None
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return path.parent.parent.name.removeprefix("models--").replace("--", "/", 1)
    return str(path)
