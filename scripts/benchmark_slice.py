"""Measures a live E2B slice of E4B against the same slice as a file: time to make it, memory and decode speed.

    python scripts/make_random_gguf.py /tmp/e4b-q4_k_m.gguf --shape e4b
    gemma3n convert /tmp/e4b-q4_k_m.gguf /tmp/e2b-slice.gguf --slice e2b
    python scripts/benchmark_slice.py /tmp/e4b-q4_k_m.gguf /tmp/e2b-slice.gguf

It needs Linux. Keep the machine otherwise idle.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import gemma3n
from gemma3n.api.measure import random_tokens

PROMPT = 64
NEW_TOKENS = 48
ROUNDS = 5


def decode_speed(lm: gemma3n.LM) -> float:
    """In tokens/s."""
    lm.clear_cache()
    out = lm.generate(
        random_tokens(lm.model.config.vocab_size, PROMPT), max_tokens=NEW_TOKENS + 1, temperature=0, ignore_eos=True
    )
    return NEW_TOKENS / out.generation_seconds


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("e4b")
    parser.add_argument("e2b", help="converted from it with --slice e2b")
    args = parser.parse_args()

    whole = gemma3n.load(args.e4b, device="cpu")
    decode_speed(whole)
    before = resident_megabytes()
    started = time.perf_counter()
    live = whole.slice("e2b")
    print(f"| Making the slice | {time.perf_counter() - started:.2f} s |")
    decode_speed(live)
    added = resident_megabytes() - before
    print(f"| Resident memory, once both have generated | {added:.0f} MB beside {before:.0f}, {added / before:.1%} |")

    converted = gemma3n.load(args.e2b, device="cpu")
    decode_speed(converted)
    speeds = [(decode_speed(live), decode_speed(converted)) for _ in range(ROUNDS)]
    ratio = median(ours / theirs for ours, theirs in speeds)
    print(f"| Decode | {median(ours for ours, _ in speeds):.1f} tokens/s, {ratio:.2f}x the converted slice |")


if __name__ == "__main__":
    main()
