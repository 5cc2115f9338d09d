"""`gemma3n compare`."""

import json
from argparse import Namespace
from dataclasses import asdict

from tqdm import tqdm

from .. import measure
from ..comparison import compare
from ..loading import load
from .common import read_input, set_threads


def run(args: Namespace) -> None:
    text = read_input(args.files, "text").rstrip("\n")
    set_threads(args.threads)
    a, b = (load(source, args.device, args.dtype) for source in (args.a, args.b))
    shortest = min(a, b, key=lambda lm: lm.model.config.context_length)
    chunks = measure.chunks(shortest, text, args.context)[: args.chunks]
    result = compare(a, b, tqdm(chunks, unit="chunk", leave=False, disable=None), args.layers)
    if args.json:
        print(json.dumps(asdict(result) | {"context": args.context}))
        return
    change = result.perplexity_b / result.perplexity_a - 1
    print(f"Tokens               {result.tokens}, in chunks of {args.context}")
    print(f"Perplexity of A      {result.perplexity_a:.4f}")
    print(f"Perplexity of B      {result.perplexity_b:.4f} ({change:+.2%})")
    print(
        f"KL divergence        {result.kl_divergence:.6f} mean, {result.kl_divergence_p99:.6f} at the 99th percentile"
    )
    print(f"Top-token agreement  {result.top_token_agreement:.2%}")
    if result.layer_errors:
        print("\nLayer  Relative error")
        for layer, error in enumerate(result.layer_errors):
            print(f"{layer:>5}  {error:.6f}")
