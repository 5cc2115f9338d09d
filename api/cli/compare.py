"""`gemma3n compare`."""

import json
from argparse import Namespace
from dataclasses import asdict

from tqdm import tqdm

from .. import measure
from ..comparison import Comparison, compare, letter
from ..loading import load
from .common import read_input, set_threads


def run(args: Namespace) -> None:
    text = read_input(args.files, "text").rstrip("\n")
    set_threads(args.threads)
    a, *others = (load(source, args.device, args.dtype) for source in (args.a, *args.b))
    shortest = min(a, *others, key=lambda lm: lm.model.config.context_length)
    chunks = measure.chunks(shortest, text, args.context)[: args.chunks]
    results = compare(a, others, tqdm(chunks, unit="chunk", leave=False, disable=None), args.layers)
    if args.json:
        for source, result in zip(args.b, results, strict=True):
            print(json.dumps(asdict(result) | {"context": args.context, "model": source}))
        return
    print(f"Tokens               {results[0].tokens}, in chunks of {args.context}")
    print(f"Perplexity of A      {results[0].perplexity_a:.4f}")
    for index, (source, result) in enumerate(zip(args.b, results, strict=True), 1):
        if len(results) > 1:
            print(f"\nModel {letter(index)}              {source}")
        _print_result(letter(index), result)


def _print_result(name: str, result: Comparison) -> None:
    change = f"{result.perplexity_b / result.perplexity_a - 1:+.2%} ± {result.perplexity_change_error:.2%}"
    divergence = f"{result.kl_divergence:.6f} ± {result.kl_divergence_error:.6f}"
    print(f"Perplexity of {name}      {result.perplexity_b:.4f} ({change})")
    print(f"KL divergence        {divergence} mean, {result.kl_divergence_p99:.6f} at the 99th percentile")
    print(f"Top-token agreement  {result.top_token_agreement:.2%} ± {result.top_token_agreement_error:.2%}")
    if result.layer_errors:
        print("\nLayer  Relative error")
        for layer, error in enumerate(result.layer_errors):
            print(f"{layer:>5}  {error:.6f}")
