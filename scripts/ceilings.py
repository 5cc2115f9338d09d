"""Prints, as JSON, this machine's memory bandwidth and int8 GEMM rate, and the least work that a model asks of them.

    python scripts/ceilings.py /tmp/e2b-q4_k_m.gguf

The bandwidth is torch's sum over 1 GB. The GEMM is oneDNN's, 512 x 2048 x 8192, on prepacked weights without groups.
"""

import argparse
import json
import time
from collections.abc import Callable
from statistics import NormalDist, median

import torch

import gemma3n
from gemma3n.model import Backbone
from gemma3n.model.weights import Linear, Routed


def seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)


def machine() -> dict[str, float]:
    memory = torch.ones(1 << 28)
    x = torch.randint(128, (512, 2048), dtype=torch.uint8)
    weight = torch.randint(128, (8192, 2048), dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(weight, x.shape)
    scales = torch.ones(1)
    zeros = torch.zeros(1).long()
    arguments: tuple = x, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    gemm = seconds(lambda: torch.ops.onednn.qlinear_pointwise(*arguments))
    return {"GB/s": memory.nbytes / seconds(memory.sum) / 1e9, "GOP/s": 2 * len(x) * weight.numel() / gemm / 1e9}


def work(model: Backbone) -> dict[str, float]:
    """Of matrix products only. Inactive units and experts don't count, nor what a prefill can skip."""
    config = model.config
    read = 0.0
    operations = 0.0
    for name, module in model.named_modules():
        if not isinstance(module, Linear | Routed):
            continue
        share = 1.0
        prefilled = not name.startswith(("lm_head", "altup_unembed"))
        if name.startswith("layers."):
            layer = int(name.split(".")[1])
            last_owner = config.owning_layers - 1
            prefilled = layer < last_owner or (layer == last_owner and name.endswith(("k_proj", "v_proj")))
            quantile = config.sparsity_quantiles[layer] if config.sparsity_quantiles else None
            if quantile is not None and name.endswith(("mlp.up_proj", "mlp.down_proj")):
                share = 1 - NormalDist().cdf(quantile)
            experts = config.layer_specs[layer].ffn.experts if ".experts." in name else None
            if experts and isinstance(module, Routed):
                share = experts.used / experts.count
        read += share * module.weight.nbytes
        if prefilled:
            operations += share * 2 * module.shape[0] * module.shape[1]
    return {"GB a decoded token": read / 1e9, "GOP a prefilled token": operations / 1e9}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(json.dumps(machine() | work(gemma3n.load(args.model, "cpu").model)))
