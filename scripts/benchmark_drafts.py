"""Measures the default drafts against `draft=False`, on a trained chat model.

    python scripts/benchmark_drafts.py HuggingFaceTB/SmolLM2-135M-Instruct

The two take turns, each in a model of its own. A task's first round includes recording the steps with drafts.
Keep the machine otherwise idle.
"""

import argparse
import time
from statistics import median
from typing import Any

import gemma3n

ROUNDS = 7
FUNCTION = """\
def summarize(orders):
    totals = {}
    for order in orders:
        if order.customer not in totals:
            totals[order.customer] = 0
        totals[order.customer] += order.price * order.quantity
    best = max(totals, key=totals.get)
    print("The best customer is", best, "with", totals[best])
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
"""
FIELDS = ("age_in_years", "height_in_centimetres", "weight_in_kilograms", "number_of_children")
FORM = {
    "type": "object",
    "properties": {name: {"type": "integer", "minimum": 0, "maximum": 200} for name in FIELDS},
    "required": FIELDS,
    "additionalProperties": False,
}
STORY = "Write a story about a lighthouse keeper."
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Renaming a variable in a function": (f"Rename totals to sums:\n```python\n{FUNCTION}```", {"temperature": 0}),
    "Filling in a JSON form": ("Describe a person in JSON.", {"schema": FORM}),
    "Free prose": (STORY, {}),
    "Free prose, 16 at once": (STORY, {"n": 16, "max_tokens": 32}),
}


def timed(lm: gemma3n.LM, prompt: str, options: dict[str, Any]) -> tuple[float, list[gemma3n.Generation]]:
    """The seconds of a call, apart from reading its prompt, and its results."""
    messages = [{"role": "user", "content": prompt}]
    lm.chat(messages, max_tokens=1)
    started = time.perf_counter()
    results = lm.chat(messages, **{"max_tokens": 128, "n": 1, **options})
    return time.perf_counter() - started, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    args = parser.parse_args()

    print("| Task | Speed in the first round | In the later ones | Guesses accepted |\n|---|---|---|---|")
    for name, (prompt, options) in TASKS.items():
        plain, drafting = (gemma3n.load(args.model, device="cpu") for _ in range(2))
        speeds = []
        results = []
        for seed in range(ROUNDS):
            plain_seconds, expected = timed(plain, prompt, {**options, "seed": seed, "draft": False})
            seconds, found = timed(drafting, prompt, {**options, "seed": seed})
            if [each.tokens for each in found] != [each.tokens for each in expected]:
                raise SystemExit(f"drafts changed the text of: {name}")
            speeds.append(plain_seconds / seconds)
            results += found
        guesses = f"{sum(each.accepted_tokens for each in results)} of {sum(each.drafted_tokens for each in results)}"
        print(f"| {name} | {speeds[0]:.2f}x | {median(speeds[1:]):.2f}x | {guesses} |", flush=True)


if __name__ == "__main__":
    main()
