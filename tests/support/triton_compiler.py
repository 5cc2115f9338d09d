"""Compiles every Triton kernel for one GPU architecture, as its wrapper launches it, and prints what each needs.

Run as a program, because a process that interprets Triton cannot also compile it.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gemma3n.kernels import checks, cuda, linear, samples
from gemma3n.kernels.cuda import target


def calls():
    """Each packing gets the GEMV and one GEMM; the tiles and types of a GEMM do not depend on the packing."""
    cuda.register_versions()
    for variant in checks.variants():
        if cuda.NAME in variant.operation.versions and variant.is_read_by(cuda.PACKINGS):
            yield from ((variant, tokens, True) for tokens in (1, 70))
    for dtype in (None, *samples.DENSE):
        yield from ((checks.Variant(linear, "Q4_K", dtype), tokens, False) for tokens in (1, 16, 64, 70))


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}


def main(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, programs, *args, **options):
        compiled = kernel.warmup(*args, grid=(programs,), **options)
        facts = {
            "shared": compiled.metadata.shared,
            "tensor_cores": "mma." in compiled.asm["ptx"].replace("_async", ""),
        }
        about = {"kernel": compiled.name, "variant": str(variant), "tokens": tokens}
        print(json.dumps(about | facts | resources(compiled.asm["cubin"])), flush=True)

    target.launch, target.capability = compile_only, lambda device: capability
    for variant, tokens, full_size in calls():
        arguments = checks.moved(variant.example(tokens, full_size), torch.device("meta"))
        cuda.version(variant.operation)(*arguments)


if __name__ == "__main__":
    assert not os.environ.get("TRITON_INTERPRET")
    main(int(sys.argv[1]))
