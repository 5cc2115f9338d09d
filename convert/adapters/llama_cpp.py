"""LoRA adapters in llama.cpp's GGUF form."""

import math
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ...model import Config
from ...text import ChatTemplate
from ..caveats import warn
from ..checkpoint import HEAD, TABLE, Factors
from ..gguf.names import STACKED, gguf_layout, gguf_name, interleaved_rows, is_interleaved
from ..gguf.side_files import ADAPTER, open_side_file, write_side_file
from .lora import EMBEDDING, AdapterContents, paired

_TEMPLATE_KEY = "tokenizer.chat_template"


def read_gguf_adapter(path: Path, config: Config) -> AdapterContents:
    file = open_side_file(path, ADAPTER)
    fields = file.fields
    if fields.get("adapter.type", str, "lora") != "lora" or "adapter.alora.invocation_tokens" in fields:
        raise UnsupportedModel(f"{path} is not a plain LoRA adapter")
    if (architecture := fields.get("general.architecture", str)) != config.architecture:
        raise BadCheckpoint(f"{path} adapts a {architecture} model, but this is a {config.architecture} model")
    layout = gguf_layout(replace(config, shared_kv_layers=0, tied_head=False))
    halves: dict[str, dict[str, Tensor]] = {}
    for name in file.infos:
        matrix, _, half = name.rpartition(".lora_")
        if half not in ("a", "b") or matrix in STACKED:
            raise UnsupportedModel(f"{path}: tensor {name} is not a LoRA factor of a matrix, and cannot be applied")
        module = layout[matrix][1][0].removesuffix(".weight") if matrix in layout else matrix
        values = file.tensor(name).dequantize().clone()
        if module == EMBEDDING:  # the factor with a row for each token is stored as lora_a
            half, values = ("b", values) if half == "a" else ("a", values.transpose(0, -1))
        halves.setdefault(module, {})[half] = values
    factors = paired(path, config, halves, [])
    for module, (a, b) in factors.items():
        if is_interleaved(f"{module}.weight", config):
            factors[module] = Factors(a, b[interleaved_rows(len(b), config).argsort()])
    if not math.isfinite(alpha := fields.get("adapter.lora.alpha", float, 0.0)):
        raise BadCheckpoint(f"{path} is damaged: its alpha is {alpha}")
    if not alpha:  # which means a scale of 1
        factors, alpha = {module: Factors(a, b * len(a)) for module, (a, b) in factors.items()}, 1.0
    source = fields.get(_TEMPLATE_KEY, str, "")
    return AdapterContents(factors, alpha, chat_template=ChatTemplate(source) if source else None)


def gguf_names(config: Config, modules: list[str]) -> list[str]:
    names = [gguf_name(module, config.architecture) for module in modules]
    if stacked := [module for module, name in zip(modules, names, strict=True) if name in STACKED]:
        raise InvalidArgument(f"a GGUF adapter has no place for {stacked[0]}. Save a PEFT folder instead")
    return names


def write_gguf_adapter(path: Path, config: Config, adapter: AdapterContents) -> None:
    factors, tensors = adapter.factors, {}
    for name, (module, (a, b)) in zip(gguf_names(config, list(factors)), factors.items(), strict=True):
        if is_interleaved(f"{module}.weight", config):
            b = b.cpu()[interleaved_rows(len(b), config)]
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = (b, a.t()) if module == EMBEDDING else (a, b)
    if config.tied_head and any(f"{module}.weight" in (HEAD, TABLE) for module in factors):
        warn("llama.cpp cannot adapt one of a tied embedding and head, though gemma3n can. For it, merge the adapter")
    metadata = {
        "general.architecture": config.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapter.alpha),
    }
    if adapter.chat_template:
        metadata[_TEMPLATE_KEY] = adapter.chat_template.source
    write_side_file(path, metadata, tensors)
