"""`gemma3n convert`."""

import math
import signal
import sys
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ...convert import Conversion, read_adapter
from ...errors import InvalidArgument
from ...kernels.devices import readable_size
from ..conversion import convert_model
from ..loading import open_source
from .adapters import summed
from .common import set_threads

_PASSED_ON: tuple[str, ...] = (
    "type",
    "imatrix",
    "split_max_size",
    "prune_layers",
    "ffn_widths",
    "slice",
    "media",
    "dry_run",
    "force",
)
_PASSED_ON += ("calibrate", "calibration_tokens", "size", "publish", "evaluate")


def run(args: Namespace) -> None:
    set_threads(args.threads)
    if args.base:
        _convert_adapter(args)
        return
    if args.multimodal:
        raise InvalidArgument("--multimodal is for converting an adapter, which needs --base")
    first_matches: dict[str, str] = {}
    for pattern, kind in args.tensor_type:
        first_matches.setdefault(pattern, kind)
    options = {name: getattr(args, name) for name in _PASSED_ON}
    options |= {"merge_lora": summed(args.merge_lora), "revision": args.revision}
    with terminate_as_interrupt():
        result = convert_model(
            args.source, args.dest, tensor_types=first_matches, override_kv=dict(args.override_kv), **options
        )
    if args.dry_run:
        print("\n".join(_plan(result)))
    weights = sum(math.prod(tensor.shape) for tensor in result.tensors.values())
    bits = 8 * sum(tensor.size for tensor in result.tensors.values()) / weights
    files = f" in {len(result.files)} files" if len(result.files) > 1 else ""
    density = "" if args.publish else f", {bits:.2f} bits a weight"
    print(
        f"{'Would write' if args.dry_run else 'Wrote'} {result.path}: {readable_size(result.size)} "
        f"({result.size:,} bytes){files}{density}"
    )


def _convert_adapter(args: Namespace) -> None:
    for name in (*_PASSED_ON, "tensor_type", "override_kv", "merge_lora"):
        if name != "force" and getattr(args, name):
            raise InvalidArgument(f"--{name.replace('_', '-')} is for models, but with --base the source is an adapter")
    adapter = read_adapter(args.source, open_source(args.base, args.revision))
    print(f"Wrote {adapter.save(args.dest, multimodal=args.multimodal, force=args.force)}: {adapter}")


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """So that `kill`, or Ctrl-Break on Windows, removes the unfinished files, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    terminate = getattr(signal, "SIGBREAK", signal.SIGTERM)  # Windows never delivers SIGTERM
    previous = signal.signal(terminate, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(terminate, previous)


def _plan(result: Conversion) -> list[str]:
    lines = []
    width = max(map(len, result.tensors)) + 2
    sizes: Counter[str] = Counter()
    for name, tensor in result.tensors.items():
        change = tensor.type
        if tensor.source_type != tensor.type:
            change = f"{tensor.source_type or 'zeros'} -> {tensor.type}"
        lines.append(f"{name:<{width}}{list(tensor.shape)!s:<18}{change:<16}{tensor.size:>15,}")
        sizes[tensor.type] += tensor.size
    counts = Counter(tensor.type for tensor in result.tensors.values())
    totals = [f"{kind:<8}{counts[kind]:>5} tensors{readable_size(size):>12}" for kind, size in sizes.most_common()]
    return [*lines, "", *totals, ""]
