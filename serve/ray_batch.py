"""`batch.results` on Ray Data, with one replica of the model in each worker. Ray does all the scheduling."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow
import ray
from ray.exceptions import RayError

from ..errors import Error, InvalidArgument
from ..scheduling import MAX_RUNNING
from ..text.plural import counted
from . import batch
from .records import Line
from .served import Served

_BLOCKS_PER_WORKER = 4  # at the least, so that a short job keeps them all busy
_FIRST_BLOCK_LINES = 8


class _Replica:
    def __init__(self, open_model: Callable[[], Served], defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        self._served: Served | str
        try:
            self._served = open_model()
            batch.check_defaults(self._served, defaults)
        except Error as error:  # Ray would start the worker again and again
            self._served = str(error)

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        if isinstance(self._served, str):
            return pyarrow.table({"result": [""], "failure": [self._served]})
        lines = [Line(row["number"], row["text"].decode(errors="surrogateescape")) for row in block.to_pylist()]
        results = list(batch.results(lines, self._served, self._defaults))
        return pyarrow.table({"result": results, "failure": [""] * len(results)})


def results(
    lines: Iterator[Line],
    open_model: Callable[[], Served],
    defaults: dict[str, Any],
    address: str,
    workers: int | None,
    threads: int | None,
    use_gpus: bool,
) -> Iterator[str]:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"cannot connect to Ray at {address}: {error}") from None
    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        workers, resources = _placement(workers, threads, use_gpus)
        logging.getLogger("gemma3n.serve").info("[on %s]", counted(workers, "Ray worker"))
        answered = _dataset(lines, workers).map_batches(
            _Replica,
            fn_constructor_args=(open_model, defaults),
            compute=ray.data.ActorPoolStrategy(size=workers),
            batch_size=None,
            batch_format="pyarrow",
            **resources,
        )
        for row in answered.iter_rows():
            if row["failure"]:
                raise InvalidArgument(f"a Ray worker cannot start: {row['failure']}")
            yield row["result"]
    except RayError as error:
        raise InvalidArgument(f"the job failed on Ray, and can be resumed: {error}") from None
    # After an error, Ray's own exit handler does this. Its threads may still be at work, and one that finds Ray shut
    # down ends the process before the error is shown.
    ray.shutdown()


def _placement(workers: int | None, threads: int | None, use_gpus: bool) -> tuple[int, dict[str, Any]]:
    """The number of replicas, and what each reserves: by default a GPU each, or else the CPUs of a node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if use_gpus and gpus:
        room = gpus
        workers = workers or gpus
        resources = {"num_gpus": 1, "num_cpus": threads or 1}
    else:
        node_cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        workers_per_node = math.ceil((workers or 1) / max(1, len(node_cpus)))
        worker_cpus = threads or max(1, min(node_cpus, default=1) // workers_per_node)
        room = sum(cpus // worker_cpus for cpus in node_cpus)
        if not workers:
            workers = max(1, room if threads else len(node_cpus))
        resources = {"num_cpus": worker_cpus}
    if workers > room:  # Ray would wait for them for ever
        raise InvalidArgument(f"the Ray cluster has room for {counted(room, 'worker')}, not {workers}")
    return workers, resources


def _dataset(lines: Iterator[Line], workers: int) -> "ray.data.Dataset":
    """The lines go to Ray's object store, which spills to disk, so the workers need not see the file."""
    blocks = []
    size = _FIRST_BLOCK_LINES
    while block := list(islice(lines, size)):
        texts = pyarrow.array([line.text.encode(errors="surrogateescape") for line in block], pyarrow.large_binary())
        blocks.append(ray.put(pyarrow.table({"number": [line.number for line in block], "text": texts})))
        doublings = len(blocks) // (workers * _BLOCKS_PER_WORKER)
        size = min(4 * MAX_RUNNING, _FIRST_BLOCK_LINES * 2**doublings)
    return ray.data.from_arrow_refs(blocks)
