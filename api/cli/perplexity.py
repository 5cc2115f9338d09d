"""`gemma3n perplexity`."""

import json
from argparse import Namespace

from tqdm import tqdm

from .. import measure
from .common import load_model, read_input


def run(args: Namespace) -> None:
    text = read_input(args.files, "text").rstrip("\n")
    lm = load_model(args)
    chunks = measure.chunks(lm, text, args.context)[: args.chunks]
    value, count = measure.perplexity(lm, tqdm(chunks, unit="chunk", leave=False, disable=None))
    if args.json:
        print(json.dumps({"perplexity": value, "tokens": count, "context": args.context}))
    else:
        print(f"perplexity {value:.4f} over {count} tokens, in chunks of {args.context}")
