"""`gemma3n inspect`."""

import json
import math
from argparse import Namespace
from typing import Any

from ...convert import Checkpoint, architecture_of
from ...kernels.cpu import extension, native
from ...kernels.devices import readable_size as _size
from ...lab.display import sliding_facts
from ...model import Config
from ..loading import open_source


def run(args: Namespace) -> None:
    checkpoint = open_source(args.source or args.model, args.revision)
    facts = _facts(checkpoint, args.context)
    if args.tensors:
        facts["tensors"] = {name: {"type": t.type, "shape": t.shape} for name, t in checkpoint.tensors.items()}
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_describe(checkpoint, facts)))


def _facts(checkpoint: Checkpoint, context: int) -> dict[str, Any]:
    config = checkpoint.config
    tensors = checkpoint.tensors
    types: dict[str, dict[str, Any]] = {}
    for tensor in tensors.values():
        has_kernel = tensor.packing is None or tensor.packing in native.PACKINGS
        entry = types.setdefault(tensor.type, {"tensors": 0, "parameters": 0, "bytes": 0, "native": has_kernel})
        entry["tensors"] += 1
        entry["parameters"] += math.prod(tensor.shape)
        entry["bytes"] += tensor.data.nbytes
    row_table = architecture_of(config).row_table
    by_row = tensors[row_table].data.nbytes if row_table in tensors else 0
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": config.architecture,
        "config": config.as_dict(),
        "parameters": sum(entry["parameters"] for entry in types.values()),
        "types": dict(sorted(types.items(), key=lambda item: -item[1]["bytes"])),
        "memory": {
            "weights": sum(entry["bytes"] for entry in types.values()) - by_row,
            "per_layer_table": by_row,
            "cache": _cache_bytes(config, context),
            "cache_tokens": context,
        },
        "tokenizer_pieces": len(checkpoint.tokenizer) if checkpoint.tokenizer else None,
        "chat_template": checkpoint.chat_template is not None,
        "sampling": checkpoint.sampling,
        "kernels": extension.active,
    }


def _cache_bytes(config: Config, context: int) -> int:
    """Keys and values take 16 bits, and a recurrent state 32. An encoder holds one layer of each kind."""
    specs = config.attention_kinds.values() if config.is_encoder else config.attention_specs
    total = 0
    for spec in {spec.kv_source: spec for spec in specs}.values():  # layers that share keys and values count once
        head_size = spec.key_size if spec.memory == "latent" else spec.key_size + spec.value_size
        row = spec.kv_heads * head_size
        total += 4 * row if spec.memory == "state" else 2 * row * context
    return total


def _describe(checkpoint: Checkpoint, facts: dict[str, Any]) -> list[str]:
    config = checkpoint.config
    memory = facts["memory"]
    sliding = sliding_facts(config)
    heads = (f"{s.heads} query and {s.kv_heads} KV heads of {s.key_size}" for s in config.attention_kinds.values())
    widths = sorted(set(config.ffn_widths))
    rows = {
        "Model": f"{facts['path']} ({facts['format']})",
        "Architecture": f"{config.architecture}, {facts['parameters']:,} parameters",
        "Layers": f"{config.layers}" + (f", of which {' and '.join(sliding)}" if sliding else ""),
        "Widths": f"hidden {config.hidden_size}, FFN {widths[0]}" + (f" to {widths[-1]}" if widths[1:] else ""),
        "Attention": "; ".join(dict.fromkeys(heads)),
        "Context": f"{config.context_length:,} tokens",
        "Vocabulary": f"{config.vocab_size:,}" + ("" if checkpoint.tokenizer else " (no tokenizer)"),
        "Chat template": "yes" if facts["chat_template"] else "no",
    }
    rows |= config.highlights()
    if not config.is_causal_lm:
        rows["Use"] = f"it {config.purpose.value}"
    if config.attention_specs[0].memory == "state":
        rows["Attention"] = f"none; a state with {config.heads} heads of {config.head_dim}"
        held = "state for each sequence and kept prefix"
    else:
        held = f"cache for {memory['cache_tokens']:,} tokens"
    rows["Memory needed"] = (
        f"{_size(memory['weights'] + memory['cache'])} beside torch: {_size(memory['weights'])} of weights, "
        f"and at most {_size(memory['cache'])} of {held}"
    )
    if memory["per_layer_table"]:
        rows["Left on disk"] = f"{_size(memory['per_layer_table'])} of per-layer embeddings, read by row"
    rows["Kernels"] = facts["kernels"]
    lines = [f"{label:<15}{text}" for label, text in rows.items()]
    lines += ["", f"{'Type':<9}{'Tensors':>8}{'Size':>12}"]
    for name, entry in facts["types"].items():
        remark = "" if entry["native"] else "  (slow)"
        lines.append(f"{name:<9}{entry['tensors']:>8}{_size(entry['bytes']):>12}{remark}")
    if facts.get("tensors"):
        lines.append("")
        lines += [f"{name:<56}{each['type']:<8}{list(each['shape'])}" for name, each in facts["tensors"].items()]
    return lines
