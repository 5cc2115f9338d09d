"""Measures decode and prefill on a GPU, beside transformers in bfloat16. It needs no network.

    python scripts/benchmark_gpu.py

Without models, it writes random ones of the E2B shape to a temporary folder, in bf16 and Q4_K_M: 12 GB.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from make_random_gguf import real_config, write

import gemma3n
from gemma3n.api.measure import random_tokens
from gemma3n.kernels import devices, timing

SHORT_PROMPT = 128
SEQUENCES = 64
PEER_TOKENS = 32  # a rate needs no more, and each of them is slow
SAMPLING = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}


def typical(measure: partial[float], rounds: int, warm_ups: int = 2) -> float:
    """The median, after runs that compile the kernels and capture the graphs."""
    rate = median([measure() for _ in range(warm_ups + rounds)][warm_ups:])
    print(f"[{measure.func.__name__}: {rate:,.0f} tokens/s]", file=sys.stderr)  # in case the run is cut short
    return rate


def prefill_rate(prefill: Callable[[], object], args: argparse.Namespace) -> float:
    timing.synchronize(args.device)
    started = time.perf_counter()
    prefill()
    timing.synchronize(args.device)
    return args.prompt_tokens / (time.perf_counter() - started)


def peak_memory(device: torch.device) -> str:
    """What torch has taken from the driver, at most since the last call."""
    if device.type != "cuda":
        return f"{torch.mps.driver_allocated_memory() / 1e9:.2f}" if device.type == "mps" else ""
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    return f"{peak / 1e9:.2f}"


def ours(lm: gemma3n.LM, args: argparse.Namespace) -> tuple[list[float], str]:
    """The three rates, and the peak memory of one sequence's prefill and decoding."""
    peak_memory(args.device)
    prompt = random_tokens(lm.model.config.vocab_size, args.prompt_tokens)
    context = lm.context(args.prompt_tokens)

    def decode_rate(sequences: int) -> float:
        options = {"max_tokens": 1 + args.new_tokens, "n": sequences, "ignore_eos": True, **SAMPLING}
        slowest = max(result.generation_seconds for result in lm.generate(prompt[:SHORT_PROMPT], **options))
        return sequences * args.new_tokens / slowest

    def prefill() -> None:
        context.cache.clear()
        context.decode(prompt)

    alone, prefilling = (
        typical(each, args.rounds) for each in (partial(decode_rate, 1), partial(prefill_rate, prefill, args))
    )
    peak = peak_memory(args.device)
    return [alone, typical(partial(decode_rate, SEQUENCES), args.rounds), prefilling], peak


@torch.inference_mode()
def theirs(model: Any, args: argparse.Namespace) -> list[float]:
    prompt = torch.tensor([random_tokens(model.config.vocab_size, args.prompt_tokens)], device=args.device)

    def decode_rate(sequences: int) -> float:
        ids = prompt[:, :SHORT_PROMPT].expand(sequences, -1)
        count = 1 + min(PEER_TOKENS, args.new_tokens)
        times = []
        clock = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "attention_mask": torch.ones_like(ids)}
        model.generate(ids, do_sample=True, streamer=clock, **SAMPLING, **lengths)
        return sequences * (count - 1) / (times[-1] - times[-count])

    prefill = partial(model, prompt, logits_to_keep=1)
    measures = [partial(decode_rate, 1), partial(decode_rate, SEQUENCES), partial(prefill_rate, prefill, args)]
    return [typical(measure, args.rounds, 1) for measure in measures]


def report(models: list[str], args: argparse.Namespace) -> None:
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    print(f"| {name}, tokens/s | Decode | Decode, {SEQUENCES} sequences | Prefill of {args.prompt_tokens} | Peak GB |")
    print("|---|---|---|---|---|")
    rows = {}
    for model in models:
        with gemma3n.load(model, args.device) as lm:
            rows[model], peak = ours(lm, args)
        print(f"| {Path(model).name} | {' | '.join(f'{rate:,.0f}' for rate in rows[model])} | {peak} |", flush=True)
    if not args.no_peer:
        peer = theirs(gemma3n.load(models[0], "cpu").to_transformers(torch.bfloat16).to(args.device), args)
        ratios = [f"{rate:,.0f} (ours: {own / rate:.1f}x)" for rate, own in zip(peer, rows[models[0]], strict=True)]
        print(f"| {Path(models[0]).name} in transformers | {' | '.join(ratios)} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="transformers runs the first")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    args = parser.parse_args()
    args.device = devices.choose(args.device)
    with tempfile.TemporaryDirectory() as folder:
        made = {} if args.models else {mix: Path(folder, f"e2b-{mix}.gguf") for mix in ("bf16", "q4_k_m")}
        for mix, path in made.items():
            write(path, real_config("e2b"), mix)
        report(args.models or [str(path) for path in made.values()], args)


if __name__ == "__main__":
    main()
