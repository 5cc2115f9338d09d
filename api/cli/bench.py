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
    length, limit = args.prompt_tokens + args.new_tokens, lm.model.config.context_length
    if length > limit:
        raise PromptTooLong(f"the benchmark needs {length} tokens, but the context holds {limit}")
    measure.speed(lm, 8, 1)  # pages the weights in
    runs = []
    for repeat in range(args.repeats):
        runs.append(measure.speed(lm, args.prompt_tokens, args.new_tokens, args.sequences))
        note(f"[run {repeat + 1} of {args.repeats}: prefill {runs[-1][0]:.1f}, decode {runs[-1][1]:.1f} tokens/s]")
    prefill, decode = map(median, zip(*runs, strict=True))
    kernels, threads = devices.kernel_set(lm.device), torch.get_num_threads()
    if args.json:
        print(json.dumps({"prefill": prefill, "decode": decode, "kernels": kernels, "threads": threads}))
    else:
        setting = f"{kernels} kernels, {counted(threads, 'thread')}"
        print(f"prefill {prefill:.1f} tokens/s, decode {decode:.1f} tokens/s ({setting})")
