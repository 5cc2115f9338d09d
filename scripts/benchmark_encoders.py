"""Measures an embedder, a reranker and a T5 in turn with transformers, on trained weights and on the CPU.

    python scripts/benchmark_encoders.py

It downloads 0.5 GB. transformers gets its texts sorted by length, in batches of 32, as sentence-transformers does it.
"""

import argparse
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
import transformers

import gemma3n

WORDS = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics[name] for name in ("objects", "execmodel", "types")))
PASSAGES = [" ".join(WORDS[70 * i : 70 * i + 20 + 37 * i % 100]) for i in range(64)]  # of 20 to 120 words
QUERY = "When is an object garbage-collected?"
NEW_TOKENS = 32
Pairs = dict[str, tuple[Callable[[], object], Callable[[], object]]]


def both(name: str, auto: Any) -> tuple[gemma3n.LM, Any, Any]:
    return gemma3n.load(name, "cpu"), auto.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


def batches(texts: list[str]) -> list[list[str]]:
    return [sorted(texts, key=len)[start : start + 32] for start in range(0, len(texts), 32)]


def embedding() -> Pairs:
    lm, model, tokenizer = both("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)

    def theirs(texts: list[str]) -> object:
        inputs = (tokenizer(some, padding=True, return_tensors="pt") for some in batches(texts))
        return [(model(**each).last_hidden_state * each.attention_mask[..., None]).sum(1) for each in inputs]

    return {
        "MiniLM, 64 passages": (lambda: lm.embed(PASSAGES), lambda: theirs(PASSAGES)),
        "MiniLM, one query": (lambda: lm.embed(QUERY), lambda: theirs([QUERY])),
    }


def ranking() -> Pairs:
    lm, model, tokenizer = both("cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification)

    def theirs() -> object:
        return [
            model(**tokenizer([QUERY] * len(some), some, padding=True, return_tensors="pt"))
            for some in batches(PASSAGES)
        ]

    return {"Reranker, 64 passages": (lambda: lm.rerank(QUERY, PASSAGES), theirs)}


def rewriting() -> Pairs:
    lm, model, tokenizer = both("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM)

    def pair(count: int) -> tuple[Callable[[], object], Callable[[], object]]:
        prompts = [f"Translate to German: {passage}" for passage in PASSAGES[1 : 1 + count]]

        def ours() -> object:
            lm.clear_cache()
            return lm.generate(prompts, temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return ours, lambda: model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **lengths)

    return {f"Flan-T5 small, {count} x {NEW_TOKENS} new tokens": pair(count) for count in (1, 16)}


def seconds(run: Callable[[], object]) -> float:
    """The mean over at least a quarter of a second."""
    started = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - started) < 0.25:
        run()
        count += 1
    return elapsed / count


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(
        f"| {torch.get_num_threads()} threads | Ours (ms) | transformers (ms) | Ratio (goal: 1x) |\n|---|---|---|---|"
    )
    for task in (embedding, ranking, rewriting):
        for label, pair in task().items():
            times = [list(map(seconds, pair)) for _ in range(1 + rounds)][1:]
            ours, theirs = (1000 * median(each) for each in zip(*times, strict=True))
            print(f"| {label} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
