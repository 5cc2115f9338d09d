"""The flags for training, applying, merging and converting adapters. Nothing here imports torch."""

import argparse
import os
import re


def add_applying(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("adapters")
    _add_scaled(group, "--lora", "PATH[:SCALE]", "a PEFT or MLX folder, or a GGUF adapter")
    _add_scaled(group, "--control-vector", "FILE[:STRENGTH]", "a control vector in llama.cpp's form")
    group.add_argument(
        "--control-vector-layers", type=_layer_range, metavar="FIRST-LAST", help="such as 10-20 (default: all)"
    )


def add_merging(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("adapters")
    _add_scaled(group, "--merge-lora", "PATH[:SCALE]", "add a LoRA adapter into the weights")
    group.add_argument("--base", metavar="MODEL", help="SOURCE is an adapter of this model: convert only the adapter")
    group.add_argument(
        "--multimodal",
        action="store_true",
        default=None,
        help="with --base, name a PEFT folder's modules as in Google's multimodal checkpoints",
    )


def add_training(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", nargs="+", metavar="DATA", help="files of plain text, JSON Lines, CSV, TSV or Parquet")
    command.add_argument(
        "-o", "--output", default="adapter", metavar="PATH", help="a PEFT folder, or a .gguf file (default: adapter)"
    )
    command.add_argument(
        "--eval-data", action="append", metavar="FILE", help="held-out data, scored before and after; may be repeated"
    )
    command.add_argument("--eval-every", type=int, metavar="N", help="also score it every N steps")
    command.add_argument("--force", action="store_true", help="replace an adapter, or another run's checkpoint")
    command.add_argument("--chat-template", metavar="NAME|FILE", help="a built-in template's name, or a Jinja file")

    group = command.add_argument_group("adapter")
    group.add_argument("--rank", type=int, metavar="R", help="default: 8; with --train, 0 means no LoRA")
    group.add_argument("--alpha", type=float, metavar="A", help="default: twice the rank")
    group.add_argument(
        "--targets",
        type=_names,
        action="extend",
        metavar="LIST",
        help="such as q_proj,v_proj (default: attention and FFN)",
    )
    group.add_argument(
        "--train",
        type=_names,
        action="extend",
        metavar="LIST",
        help="modules to train whole, such as '*norm,altup,laurel'",
    )
    group.add_argument("--start", metavar="PATH", help="go on training this adapter, in place of a new one")

    group = command.add_argument_group("training (to resume a run that was cut off, repeat its command)")
    length = group.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=int, metavar="N", help="passes over the data (default: 1)")
    length.add_argument("--steps", type=int, metavar="N", help="updates, in place of --epochs")
    group.add_argument("--batch-size", type=int, metavar="N", help="examples in a step (default: 4)")
    group.add_argument("--learning-rate", type=float, metavar="RATE", help="the peak (default: 2e-4)")
    group.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="cut conversations to N tokens, and split texts there (default: nothing is cut, and texts split at 512)",
    )
    group.add_argument("--seed", type=int, help="default: 0")
    group.add_argument("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints (default: 60)")
    group.add_argument(
        "--no-gradient-checkpointing",
        dest="gradient_checkpointing",
        action="store_false",
        help="faster, but keeps every layer's activations",
    )


def _add_scaled(group: argparse._ArgumentGroup, flag: str, metavar: str, summary: str) -> None:
    group.add_argument(
        flag, type=_scaled_path, action="append", default=[], metavar=metavar, help=f"{summary}; may be repeated"
    )


def _scaled_path(text: str) -> tuple[str, float]:
    parts = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", text)
    if parts is None or os.path.exists(text):  # a file's own name may end in a colon and a number
        return text, 1.0
    return parts[1], float(parts[2])


def _layer_range(text: str) -> range:
    span = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text.strip())
    if not span or int(span[1]) > int(span[2] or span[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a layer nor a range like 10-20")
    return range(int(span[1]), int(span[2] or span[1]) + 1)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()
