"""`gemma3n batch`."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any

from tqdm import tqdm

from ...errors import InvalidArgument, NumericalError
from ...files.json_lines import numbered_lines
from ...files.reading import user_path
from ...serve import Served, batch
from ...serve.journal import Journal, open_journal
from ...serve.records import VERSION, Line
from ...text.plural import counted
from .common import note, require_extra, sampling_options
from .serving import open_served, served_name, short_name


def run(args: Namespace) -> None:
    if args.workers and not args.ray:
        raise InvalidArgument("--workers needs --ray")
    if args.ray:
        require_extra("ray", "ray", "pyarrow")
    source = user_path(args.input)
    target = user_path(args.output)
    defaults = sampling_options(args)
    lines = starmap(Line, numbered_lines(source))
    if target.exists() and os.path.samefile(source, target):
        raise InvalidArgument("the output cannot be the input file")
    total = sum(1 for _ in numbered_lines(source)) if source.is_file() else None  # a pipe can be read only once
    with open_journal(target, _deciding_options(args, defaults)) as journal:
        journal.resume(lines, served_name(args))
        resumed = journal.results
        if resumed:
            note(f"[{resumed} results were already there]")
        if journal.without_options:
            note(f"[{journal.without_options} of them do not record their options, which may differ from this run's]")
        first = next(lines, None)
        if first and not resumed and _opens_array(first):
            raise InvalidArgument(f"{source} is one JSON array. Write JSON Lines: each object on a line of its own")
        remaining = chain([first], lines) if first else lines
        was_finished = resumed > 0 and first is None

        results: Iterable[str] = ()
        if args.ray:
            # A worker's result shows its model, but not by the fingerprint of version 1, and a finished job gets none.
            if 1 in journal.weights or was_finished:
                _check_model(journal, open_served(args))
            if first:
                results = _results_on_ray(remaining, defaults, args)
        elif first or resumed:
            served = open_served(args)
            _check_model(journal, served)
            batch.check_defaults(served, defaults)
            results = batch.results(remaining, served, defaults)
        for result in tqdm(results, initial=resumed, total=total, unit="line", disable=None if first else True):
            journal.add(result)

    if journal.first_error:
        note(f"[the first error: {journal.first_error}]")
    verb = "Nothing to add to" if was_finished else "Wrote"
    successes = journal.results - journal.errors
    print(f"{verb} {target}: {counted(successes, 'result')} and {counted(journal.errors, 'error')}")
    if journal.numerical_errors:  # unlike a bad line, this is the model's fault
        raise NumericalError(f"the model produced NaN or infinity for {counted(journal.numerical_errors, 'line')}")


def _opens_array(line: Line) -> bool:
    text = line.text.strip()
    return text.startswith("[") and not text.endswith("]")


def _deciding_options(args: Namespace, defaults: dict[str, Any]) -> dict[str, Any]:
    """The flags that change a result, beside those that the model's fingerprint covers."""
    options = defaults | {"capacity": args.capacity, "dtype": args.dtype, "cache_type": args.cache_type}
    options["ignore_eos"] = args.ignore_eos or None
    options["media"] = short_name(args.media) if args.media else args.media
    return options


def _check_model(journal: Journal, served: Served) -> None:
    """Refuses an output from other weights. A finished job is checked too, or it could pass for another adapter's."""
    if 1 in journal.weights:
        journal.check_weights(1, served.weights_v1)
    journal.check_weights(VERSION, served.weights)


def _results_on_ray(lines: Iterator[Line], defaults: dict[str, Any], args: Namespace) -> Iterator[str]:
    from ...serve import ray_batch

    use_gpus = args.device != "cpu"
    open_model = partial(_open_from, os.getcwd(), args)
    return ray_batch.results(lines, open_model, defaults, args.ray, args.workers, args.threads, use_gpus)


def _open_from(folder: str, args: Namespace) -> Served:
    """In a Ray worker, which starts in another folder than the one that relative paths were meant for."""
    if os.path.isdir(folder):
        os.chdir(folder)
    return open_served(args)
