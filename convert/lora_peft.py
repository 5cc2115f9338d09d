"""LoRA adapters as the PEFT library's folders."""

import json
import math
import re
from collections import Counter
from pathlib import Path

from torch import Tensor

from ..errors import BadCheckpoint, ModelNotFound, UnsupportedModel
from ..model import Config
from ..text.files import replacing
from .checkpoint import HEAD, Factors
from .diagnose import PICKLE_ADVICE
from .fields import Fields
from .hf_read import CONFIG, PREFIXES, map_safetensors
from .lora import EMBEDDING, paired
from .side_files import make_folder

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.\w+)??(?:\.weight)?")
# Other modalities, and the copy of a base table that PEFT saves beside its adapter.
_HARMLESS = re.compile(r"\b(vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|base_layer)\.")
# Each makes the adapter compute something other than W + scale B A.
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "alora_invocation_tokens", "layer_replication", "arrow_config")
# Other starts, such as PiSSA, also change the base weights.
_PLAIN_STARTS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def read_peft(folder: Path, config: Config) -> tuple[dict[str, Factors], float]:
    """The factors and alpha. Where the folder wants another scale than alpha / rank, B takes up the difference."""
    settings = _settings(folder)
    tensors, unreadable = map_safetensors(folder / WEIGHTS)
    if name := next(iter(unreadable), None):
        raise UnsupportedModel(f"{folder}: tensor {name} is {unreadable[name]}; supported: F32, F16, BF16")
    halves: dict[str, dict[str, Tensor]] = {}
    unused, their_names = [], {}
    for name, stored in tensors.items():
        if _HARMLESS.search(name):
            unused.append(name + " (a base weight: any change to it is lost)" * (".base_layer." in name))
            continue
        parts = _FACTOR.fullmatch(name.removeprefix(_WRAPPER))
        if not parts or stored.data.ndim != 2:
            raise UnsupportedModel(
                f"{folder}: tensor {name} is not a LoRA factor, and cannot be applied. Merge the adapter with PEFT"
            )
        module = parts[1].removeprefix(next(filter(parts[1].startswith, PREFIXES)))
        half, values = parts[3].lower(), stored.data.float().clone()
        if parts[2]:  # an embedding's factors belong to the transposed table
            half, values = "b" if half == "a" else "a", values.t()
        halves.setdefault(module, {})[half], their_names[module] = values, parts[1]
    factors, alpha = paired(folder, config, halves, unused), settings.get("lora_alpha", float, 8.0) or 1.0
    for module, (a, b) in factors.items():
        stabilised = math.sqrt(len(a)) if settings.get("use_rslora", bool, False) else 1
        factors[module] = Factors(a, b * (_alpha(settings, their_names[module]) * stabilised / alpha))
    return factors, alpha


def _settings(folder: Path) -> Fields:
    if not (folder / SETTINGS).exists():
        if (folder / CONFIG).exists():
            raise BadCheckpoint(f"{folder} is a language model, not a LoRA adapter")
        raise ModelNotFound(f"{folder} holds no PEFT adapter: it has no {SETTINGS}")
    if not (folder / WEIGHTS).exists():
        if (folder / "adapter_model.bin").exists():
            raise UnsupportedModel(f"{folder} has only a pickled adapter, {PICKLE_ADVICE}")
        raise ModelNotFound(f"{folder} has no weights: {WEIGHTS} is missing")
    settings = Fields.from_json(folder / SETTINGS)
    if (kind := settings.get("peft_type", str, "LORA")).upper() != "LORA":
        raise UnsupportedModel(f"{folder} is an adapter of type {kind}; only LoRA is supported")
    variants = list(filter(settings.raw, _VARIANTS))
    if (start := str(settings.raw("init_lora_weights"))).lower() not in _PLAIN_STARTS:
        variants.append(f"init_lora_weights={start}")
    if variants:
        raise UnsupportedModel(f"{folder} has {variants[0]}, so it is not plain LoRA. Merge the adapter with PEFT")
    return settings


def _alpha(settings: Fields, module: str) -> float:
    patterns = settings.section("alpha_pattern")
    try:
        key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise BadCheckpoint(f"{settings.origin}: a key of alpha_pattern is not a regular expression: {error}") from None
    alpha = settings.get("lora_alpha", float, 8.0) if key is None else patterns.get(key, float)
    if not math.isfinite(alpha):
        raise BadCheckpoint(f"{settings.origin}: the alpha of {module} is {alpha}")
    return alpha


def write_peft(folder: Path, factors: dict[str, Factors], alpha: float, base: str | None, multimodal: bool) -> None:
    from safetensors.torch import save

    tensors, ranks = {}, {}
    for module, (a, b) in factors.items():
        prefix = "" if f"{module}.weight" == HEAD else "model.language_model." if multimodal else "model."
        ranks[prefix + module] = len(a)
        halves = {"embedding_A": b.t(), "embedding_B": a.t()} if module == EMBEDDING else {"A.weight": a, "B.weight": b}
        for half, values in halves.items():
            tensors[f"{_WRAPPER}{prefix}{module}.lora_{half}"] = values.detach().cpu().contiguous()
    rank = Counter(ranks.values()).most_common(1)[0][0]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "target_modules": list(ranks),
    }
    make_folder(folder)
    with replacing(folder / SETTINGS) as settings_file, replacing(folder / WEIGHTS) as weights_file:
        settings_file.write_text(json.dumps(settings, indent=2) + "\n")
        weights_file.write_bytes(save(tensors, {"format": "pt"}))
