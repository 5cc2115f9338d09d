"""LoRA adapters in llama.cpp's GGUF form."""

import math
from pathlib import Path

from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ...model import Config
from ...text import ChatTemplate
from ..architectures import ONLY_HERE, architecture_of
from ..caveats import warn
from ..checkpoint import HEAD, TABLE, Factors, some
from ..gguf.config import widest_layout
from ..gguf.side_files import ADAPTER, open_side_file, write_side_file
from .lora import ATTENTION_SCALE_KEY, EMBEDDING, OTHER_HALF, AdapterContents, paired

_TEMPLATE_KEY = "tokenizer.chat_template"


def read_gguf_adapter(path: Path, config: Config) -> AdapterContents:
    file = open_side_file(path, ADAPTER)
    fields = file.fields
    if fields.get("adapter.type", str, "lora") != "lora" or "adapter.alora.invocation_tokens" in fields:
        raise UnsupportedModel(f"{path} is not a plain LoRA adapter")
    architecture = architecture_of(config)
    layout = widest_layout(config)
    adapted = fields.get("general.architecture", str).removesuffix(ONLY_HERE)
    if not architecture.takes_adapter_for(adapted):
        raise BadCheckpoint(f"{path} adapts a {adapted} model, but this is a {config.architecture} model")
    halves: dict[str, dict[str, Tensor]] = {}
    for name in file.infos:
        matrix, _, half = name.rpartition(".lora_")
        if half not in ("a", "b") or matrix in architecture.gguf_stacks:
            raise UnsupportedModel(f"{path}: tensor {name} is not a LoRA factor of a matrix, and cannot be applied")
        module = matrix
        if matrix in layout:
            our_names = layout[matrix][1]
            module = our_names[0].removesuffix(".weight")
        values = file.tensor(name).dequantize().clone()
        if module == EMBEDDING:  # the factor with a row for each token is stored as lora_a
            half = OTHER_HALF[half]
            if half == "a":
                values = values.transpose(0, -1)
        halves.setdefault(module, {})[half] = values
    factors = paired(path, config, halves)
    for module, (a, b) in factors.items():
        order = architecture.gguf_row_order(f"{module}.weight", len(b), config)
        if order is not None:
            factors[module] = Factors(a, b[order.argsort()])
    alpha = fields.get("adapter.lora.alpha", float, 0.0)
    if not math.isfinite(alpha):
        raise BadCheckpoint(f"{path} is damaged: its alpha is {alpha}")
    if alpha == 0:  # llama.cpp then uses a scale of 1, whatever the rank
        factors = {module: Factors(a, b * len(a)) for module, (a, b) in factors.items()}
        alpha = 1.0
    source = fields.get(_TEMPLATE_KEY, str, "")
    template = ChatTemplate(source) if source else None
    scale = fields.get(ATTENTION_SCALE_KEY, float, None)
    return AdapterContents(factors, alpha, chat_template=template, attention_scale=scale)


def gguf_names(config: Config, modules: list[str]) -> list[str]:
    architecture = architecture_of(config)
    names = list(map(architecture.gguf_name, modules))
    for module, name in zip(modules, names, strict=True):
        if name in architecture.gguf_stacks:
            raise InvalidArgument(f"a GGUF adapter has no place for {module}. Save a PEFT folder instead")
    return names


def write_gguf_adapter(path: Path, config: Config, adapter: AdapterContents) -> None:
    factors = adapter.factors
    tensors = {}
    for name, (module, (a, b)) in zip(gguf_names(config, list(factors)), factors.items(), strict=True):
        order = architecture_of(config).gguf_row_order(f"{module}.weight", len(b), config)
        if order is not None:
            b = b.cpu()[order]
        if module == EMBEDDING:  # the factor with a row for each token is stored as lora_a
            a, b = b, a.t()
        tensors[f"{name}.lora_a"] = a
        tensors[f"{name}.lora_b"] = b
    architecture_name = config.architecture
    if unapplied := _not_applied_by_llama_cpp(config, list(factors)):
        architecture_name += ONLY_HERE
        warn(
            f"llama.cpp cannot adapt {some(unapplied)}, so the file is marked as for gemma3n only. "
            "For llama.cpp, merge the adapter"
        )
    metadata = {
        "general.architecture": architecture_name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapter.alpha),
    }
    if adapter.chat_template:
        metadata[_TEMPLATE_KEY] = adapter.chat_template.source
    if adapter.attention_scale:
        metadata[ATTENTION_SCALE_KEY] = float(adapter.attention_scale)
    write_side_file(path, metadata, tensors)


def _not_applied_by_llama_cpp(config: Config, modules: list[str]) -> list[str]:
    ignored = architecture_of(config).llama_cpp_never_adapts
    unapplied = [module for module in modules if any(part in module for part in ignored)]
    if config.tied_head and any(f"{module}.weight" in (HEAD, TABLE) for module in modules):
        unapplied.append("one of a tied embedding and head")
    return unapplied
