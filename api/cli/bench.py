"""`gemma3n bench`."""

import json
from argparse import Namespace
from statistics import median

import torch

from ...errors import PromptTooLong
from ...kernels import devices
from ...text.plural import counted
from .. import measure
from .common import load_model, note


def run(args: Namespace) -> None:
    lm = load_model(args)
    length = args.prompt_tokens + args.new_tokens
    limit = lm.model.config.context_length
    if length > limit:
        raise PromptTooLong(f"the benchmark needs {length} tokens, but the context holds {limit}")
    measure.speed(lm, 8, 1)  # pages the weights in
    runs = []
    for repeat in range(args.repeats):
        prefill, decode = measure.speed(lm, args.prompt_tokens, args.new_tokens, args.sequences)
        runs.append((prefill, decode))
        note(f"[run {repeat + 1} of {args.repeats}: prefill {prefill:.1f}, decode {decode:.1f} tokens/s]")
    prefill, decode = map(median, zip(*runs, strict=True))
    kernels = devices.kernel_set(lm.device)
    threads = torch.get_num_threads()
    if args.json:
        print(json.dumps({"prefill": prefill, "decode": decode, "kernels": kernels, "threads": threads}))
    else:
        setting = f"{kernels} kernels, {counted(threads, 'thread')}"
        print(f"prefill {prefill:.1f} tokens/s, decode {decode:.1f} tokens/s ({setting})")
