from argparse import Namespace

from ..convert.adapter import adapter_destination
from ..lab.records import read_records
from ..text.files import user_path
from .common import load_model, note
from .convert import terminate_as_interrupt

_PASSED_ON = (
    "eval_data",
    "eval_every",
    "rank",
    "alpha",
    "targets",
    "start",
    "epochs",
    "steps",
    "batch_size",
    "learning_rate",
    "max_length",
    "seed",
    "checkpoint_seconds",
    "gradient_checkpointing",
    "force",
)


def run(args: Namespace) -> None:
    # A refusal should not have to wait for a download.
    adapter_destination(args.output, args.force)
    for path in filter(None, (args.data, args.eval_data)):
        if not user_path(path).is_fifo():  # which can be read only once
            read_records(path)
    options = {name: value for name in _PASSED_ON if (value := getattr(args, name)) is not None}
    lm = load_model(args)
    try:
        with terminate_as_interrupt():
            result = lm.finetune(args.data, args.output, **options)
    except KeyboardInterrupt:
        note("[interrupted; repeat the command to resume]")
        raise
    print(f"Wrote {args.output}: {result.adapter}\n{result}")
