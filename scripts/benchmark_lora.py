"""Measures what a LoRA adapter costs. Each measurement needs a process of its own.

python scripts/benchmark_lora.py step MODEL    # time and peak memory of a training step
python scripts/benchmark_lora.py decode MODEL  # decoding speed with an adapter, and with a control vector
"""

import argparse
import itertools
import resource
import statistics
import sys
import time
from collections.abc import Callable

import torch

import gemma3n
from gemma3n.api import measure
from gemma3n.lab import ControlVector


def step(lm: gemma3n.LM, rank: int, tokens: int) -> None:
    text = lm.tokenizer.decode(measure.random_tokens(len(lm.tokenizer), 4 * tokens))
    text = lm.tokenizer.decode(lm.tokenizer.encode(text)[:tokens])
    length = len(lm.tokenizer.encode(text))
    times = [time.perf_counter()]
    result = lm.finetune(
        [text],
        rank=rank,
        steps=3,
        max_length=length + 1,
        progress=False,
        callback=lambda _: times.append(time.perf_counter()),
    )
    seconds = ", ".join(f"{end - start:.1f}" for start, end in itertools.pairwise(times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{result.adapter}: steps of {length} tokens took {seconds} s; the first includes imports")
    print(f"peak resident memory, mapped weights included: {peak / 1e9:.2f} GB")


def decode(lm: gemma3n.LM, rank: int, repeats: int) -> None:
    config = lm.model.config
    adapter = lm.new_lora(rank)
    for _, b in adapter.factors.values():
        torch.nn.init.normal_(b, std=1e-3)
    vector = ControlVector({layer: torch.randn(config.hidden_size) * 1e-3 for layer in range(1, config.layers)})
    setups: dict[str, Callable[[], None]] = {
        "plain": lambda: None,
        f"LoRA of rank {rank}": lambda: lm.set_lora(adapter),
        "control vector": lambda: lm.set_control_vector(vector),
    }
    speeds: dict[str, list[float]] = {name: [] for name in setups}
    for _ in range(repeats):  # in turns, so that a busy spell slows all alike
        for name, setup in setups.items():
            lm.set_lora(None)
            lm.set_control_vector(None)
            setup()
            speeds[name].append(measure.speed(lm, prompt_tokens=16, new_tokens=64)[1])
    for name, values in speeds.items():
        print(f"{name}: {statistics.median(values):.1f} tokens/s (from {min(values):.1f} to {max(values):.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["step", "decode"])
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="in the training step")
    parser.add_argument("--repeats", type=int, default=3, help="of decoding")
    args = parser.parse_args()
    lm = gemma3n.load(args.model)
    if args.what == "step":
        step(lm, args.rank, args.tokens)
    else:
        decode(lm, args.rank, args.repeats)


if __name__ == "__main__":
    main()
