"""`gemma3n finetune`."""

from argparse import Namespace
from pathlib import Path

from ...convert import adapter_destination
from ...lab.tuning.data import read_records
from ...lab.tuning.processes import Processes
from .common import load_model, note
from .convert import terminate_as_interrupt

_PASSED_ON = (
    "special",
    "eval_every",
    "rank",
    "alpha",
    "targets",
    "train",
    "start",
    "epochs",
    "steps",
    "batch_size",
    "learning_rate",
    "seed",
    "checkpoint_seconds",
    "gradient_checkpointing",
    "force",
)


def run(args: Namespace) -> None:
    # A refusal should not have to wait for a download.
    adapter_destination(args.output, args.force)
    data = read_records(map(Path, args.data))
    held_out = read_records(map(Path, args.eval_data)) if args.eval_data else None
    options = {name: getattr(args, name) for name in _PASSED_ON if getattr(args, name) is not None}
    lm = load_model(args)
    try:
        with terminate_as_interrupt():
            result = lm.finetune(data, args.output, eval_data=held_out, max_length=args.max_length, **options)
    except KeyboardInterrupt:
        note("[interrupted; repeat the command to resume]")
        raise
    if Processes(lm.device).is_first:
        print(f"Wrote {args.output}: {result.adapter}\n{result}")
