"""On a Mac, the GPU is not always the faster device. So a model is timed on both, once."""

import platform
import sys
import time
from dataclasses import replace
from importlib.metadata import version

import torch
from torch import Tensor

from ..convert import Checkpoint, Placement, build_model
from ..engine.context import Context
from ..kernels.cpu import extension
from ..kernels.gpu.guard import reason
from ..kernels.gpu.tuning_cache import cached_choice
from ..kernels.metal import METAL

_PROMPT, _STEPS = 64, 4  # the steps stand for a reply that is as long as the prompt
_LEAST_CORRELATION = 0.8  # of the two devices' logits. It only has to catch what goes wrong between the kernels
_VERDICTS = {
    "gpu": "the Apple GPU, which is faster than the CPU for this model",
    "cpu": "the CPU, which is faster than the Apple GPU for this model",
    "failed": "the CPU, because the Metal kernels failed their check",
}


def faster_placement(checkpoint: Checkpoint, placement: Placement) -> Placement:
    """Changes only a placement on an Apple GPU that nobody asked for."""
    if not (placement.automatic and placement.device.type == METAL.device_type) or _lacks_cpu_kernels():
        return placement
    on_cpu = replace(placement, device=torch.device("cpu"))
    weights = sorted((name, stored.type, stored.shape) for name, stored in checkpoint.tensors.items())
    machine = platform.node(), platform.platform(), torch.get_num_threads(), torch.__version__, version("gemma3n-torch")
    try:
        verdict = "failed"
        if METAL.serves(placement.device):
            verdict = cached_choice(
                (machine, weights, placement), _VERDICTS, lambda: _race(checkpoint, placement, on_cpu)
            )
        choice = _VERDICTS[verdict]
    except Exception as problem:  # from torch's own operations on MPS, say. It may pass, and so is not remembered
        choice = f"the CPU, because the Apple GPU failed ({reason(problem)})"
    print(f"Using {choice}. To choose, name the device: mps or cpu.", file=sys.stderr)
    return placement if verdict == "gpu" else on_cpu


def _lacks_cpu_kernels() -> bool:
    return extension.active == extension.REFERENCE


def _race(checkpoint: Checkpoint, on_gpu: Placement, on_cpu: Placement) -> str:
    print("Checking the Metal kernels and timing them against the CPU's. This is done once.", file=sys.stderr)
    try:
        gpu_seconds, found = _trial(checkpoint, on_gpu)  # each kernel that this uses is compared with its reference
    finally:
        if torch.mps.is_available():
            torch.mps.empty_cache()
    if not all(METAL.guard.verdicts.values()):
        return "failed"
    cpu_seconds, expected = _trial(checkpoint, on_cpu)
    if not torch.corrcoef(torch.cat([found, expected]))[0, 1] > _LEAST_CORRELATION:
        return "failed"
    return "gpu" if gpu_seconds < cpu_seconds else "cpu"


def _trial(checkpoint: Checkpoint, placement: Placement) -> tuple[float, Tensor]:
    """The seconds for a prompt and a reply, and the last logits [1, vocab]. The first round compiles and records."""
    context = Context(build_model(checkpoint, placement), _PROMPT + _STEPS, placement.dtype or torch.float16)
    ids, logits = [token % checkpoint.config.vocab_size for token in range(2, 2 + _PROMPT)], []

    def timed(tokens: list[int]) -> float:
        started = time.perf_counter()
        logits.append(context.decode(tokens).cpu())
        return time.perf_counter() - started

    for _ in range(2):
        context.cache.clear()
        seconds = timed(ids) + _PROMPT * min(timed([token]) for token in ids[:_STEPS])
    return seconds, logits[-1]
