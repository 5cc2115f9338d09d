"""`gemma3n perplexity`."""

import json
from argparse import Namespace

from tqdm import tqdm

from .. import measure
from .common import cache_options, load_model, read_input


def run(args: Namespace) -> None:
    text = read_input(args.files, "text").rstrip("\n")
    options = cache_options(args)
    args.capacity = args.context  # so that the cache holds on to no earlier chunk
    lm = load_model(args)
    chunks = measure.chunks(lm, text, args.context, may_pass_context=bool(options))[: args.chunks]
    value, count = measure.perplexity(lm, tqdm(chunks, unit="chunk", leave=False, disable=None), **options)
    if args.json:
        print(json.dumps({"perplexity": value, "tokens": count, "context": args.context}))
    else:
        print(f"perplexity {value:.4f} over {count} tokens, in chunks of {args.context}")
