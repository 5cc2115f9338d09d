"""LoRA adapters as mlx-lm's folders."""

import math
from pathlib import Path

from torch import Tensor

from ...errors import BadCheckpoint, ModelNotFound, UnsupportedModel
from ...model import Config
from ..checkpoint import HEAD, Factors
from ..fields import Fields
from ..hf.names import is_tower, our_name
from .lora import EMBEDDING, OTHER_HALF, AdapterContents, changing_a_tower, paired
from .peft import SETTINGS, adapter_tensors

MLX_WEIGHTS = "adapters.safetensors"  # also how the names of a run's checkpoints end
_FUSE = "Merge it into its model with `mlx_lm.fuse --dequantize`, and load the result"


def read_mlx(weights: Path, config: Config) -> AdapterContents:
    scale = _scale(weights.parent)
    halves: dict[str, dict[str, Tensor]] = {}
    tensors = adapter_tensors(weights)
    for name, stored in tensors.items():
        if is_tower(name):
            continue
        module, _, half = our_name(name).rpartition(".lora_")
        if half not in ("a", "b") or stored.data.ndim != 2:
            raise UnsupportedModel(f"{weights}: tensor {name} is not a LoRA factor of MLX's. {_FUSE}")
        values = stored.data.float().clone()
        # MLX adds x A B to a linear layer's output, and a row of A B to an embedding.
        if module == EMBEDDING:
            half = OTHER_HALF[half]
        else:
            values = values.t()
        halves.setdefault(module, {})[half] = values
    factors = paired(weights, config, halves)
    if config.tied_head and EMBEDDING in factors:  # in MLX, a tied head is the adapted table itself
        factors.setdefault(HEAD.removesuffix(".weight"), factors[EMBEDDING])
    # MLX applies its scale as it is, while we divide alpha by each module's rank.
    rank = max(len(a) for a, _ in factors.values())
    factors = {module: Factors(a, b * (len(a) / rank)) for module, (a, b) in factors.items()}
    return AdapterContents(factors, scale * rank, tower_tensors=changing_a_tower(tensors))


def _scale(folder: Path) -> float:
    if not (folder / SETTINGS).exists():
        raise ModelNotFound(f"{folder} has an MLX adapter, but not the {SETTINGS} that gives its scale")
    settings = Fields.from_json(folder / SETTINGS)
    kind = "dora" if settings.raw("use_dora") else settings.get("fine_tune_type", str, "lora")
    if kind != "lora":
        raise UnsupportedModel(f"{folder} is an MLX fine-tune of type {kind}; only LoRA is supported. {_FUSE}")
    parameters = settings.section("lora_parameters")
    if "scale" not in parameters:
        raise UnsupportedModel(
            f"{settings.origin} has no lora_parameters.scale, so this MLX adapter is not mlx-lm's. "
            "Merge it into its unquantized model with the program that trained it"
        )
    scale = parameters.get("scale", float)
    if not math.isfinite(scale):
        raise BadCheckpoint(f"{settings.origin}: the scale is {scale}")
    return scale
