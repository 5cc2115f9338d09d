import os
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any

from tqdm import tqdm

from ..errors import InvalidArgument
from ..serve import batch
from ..serve.journal import open_journal
from ..serve.records import Line
from ..text.files import user_path
from ..text.lines import numbered_lines
from ..text.plural import counted
from .common import note, require_extra, sampling_options
from .serving import open_served, served_name


def run(args: Namespace) -> None:
    if args.workers and not args.ray:
        raise InvalidArgument("--workers needs --ray")
    if args.ray:
        require_extra("ray", "ray", "pyarrow")
    source, target, defaults = user_path(args.input), user_path(args.output), sampling_options(args)
    lines = starmap(Line, numbered_lines(source))
    if target.exists() and os.path.samefile(source, target):
        raise InvalidArgument("the output cannot be the input file")
    total = sum(1 for _ in numbered_lines(source)) if source.is_file() else None  # a pipe can be read only once
    with open_journal(target) as journal:
        journal.resume(lines, served_name(args))
        if resumed := journal.results:
            note(f"[{resumed} results were already there]")
        if first := next(lines, None):
            if not resumed and first.text.lstrip().startswith("[") and not first.text.rstrip().endswith("]"):
                raise InvalidArgument(f"{source} is one JSON array. Write JSON Lines: each object on a line of its own")
            results = _results(chain([first], lines), defaults, args)
            for result in tqdm(results, initial=resumed, total=total, unit="line", disable=None):
                journal.add(result)
        elif resumed and not args.ray:  # a finished job must not pass for that of another adapter
            journal.check_weights(open_served(args).weights)
    if journal.first_error:
        note(f"[the first error: {journal.first_error}]")
    done = "Nothing to add to" if resumed and not first else "Wrote"
    print(
        f"{done} {target}: {counted(journal.results - journal.errors, 'result')} and {counted(journal.errors, 'error')}"
    )


def _results(lines: Iterator[Line], defaults: dict[str, Any], args: Namespace) -> Iterator[str]:
    if not args.ray:
        batch.check_defaults(served := open_served(args), defaults)
        return batch.results(lines, served, defaults)
    from ..serve import ray_batch

    use_gpus = args.device != "cpu"
    open_model = partial(_open_from, os.getcwd(), args)
    return ray_batch.results(lines, open_model, defaults, args.ray, args.workers, args.threads, use_gpus)


def _open_from(folder: str, args: Namespace) -> Any:
    """In a Ray worker, which starts in another folder than the one that relative paths were meant for."""
    if os.path.isdir(folder):
        os.chdir(folder)
    return open_served(args)
