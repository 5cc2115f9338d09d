"""Making LoRA adapters, and putting them into a model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..convert import Adapter, Checkpoint, Factors, FilePath, adaptable, check_fit, read_adapter, template_under
from ..errors import InvalidArgument
from ..errors.checks import finite, whole
from ..model import Decoder
from ..model.weights import LowRank, Matrix
from ..text.reader import PromptReader
from .paths import select

RANK, MAX_RANK = 8, 1024
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class AdaptersInUse:
    """Those of one loaded model. Their chat template goes to its reader for as long as they are in use."""

    def __init__(self, base: Checkpoint, reader: PromptReader) -> None:
        self._base, self._reader = base, reader
        self.scales: dict[Adapter, float] = {}

    def use(self, model: Decoder, scales: dict[Adapter, float]) -> None:
        attach(model, scales)
        self.scales, self._reader.adapter_template = scales, template_under(scales, self._reader.own_template)

    def reader_with(self, adapter: Adapter | None) -> PromptReader:
        """As it would be with only that one in use."""
        return replace(self._reader, adapter_template=adapter.chat_template if adapter else None)

    def new(self, model: Decoder, rank: int, alpha: float | None, targets: str | Iterable[str], seed: int) -> Adapter:
        return new_adapter(self._base, model.device, rank, alpha, targets, seed)

    def read(self, model: Decoder, path: FilePath) -> Adapter:
        return read_adapter(path, self._base, model.device)

    def copy(self, model: Decoder, adapter: Adapter) -> Adapter:
        copy = Adapter(adapter.factors, adapter.alpha, self._base, model.device)
        copy.chat_template = adapter.chat_template
        return copy


def new_adapter(
    base: Checkpoint, device: torch.device, rank: int, alpha: float | None, targets: str | Iterable[str], seed: int
) -> Adapter:
    """A is random and B is zero, so it changes nothing until it is trained."""
    rank, shapes = whole("rank", rank, 1, MAX_RANK), adaptable(base.config)
    alpha = 2.0 * rank if alpha is None else finite("alpha", alpha, positive=True)
    generator = torch.Generator().manual_seed(whole("seed", seed, 0, 2**32 - 1))
    patterns = targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    factors = {}
    for path in select(patterns, shapes, "matrix that can be adapted", anywhere=True):
        rows, columns = shapes[path]
        a = torch.empty(rank, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
        factors[path] = Factors(a, torch.zeros(rows, rank))
    if not factors:
        raise InvalidArgument("targets is empty")
    return Adapter(factors, alpha, base, device)


def attach(model: Decoder, scales: Mapping[Adapter, float]) -> None:
    """Replaces the model's adapters. On their own device they are not copied, so training them shows at once."""
    matrices = {path: module for path, module in model.named_modules() if isinstance(module, Matrix)}
    updates: dict[str, list[LowRank]] = {path: [] for path in matrices}
    device = model.device

    def placed(factor: Tensor) -> nn.Parameter:
        moved = factor.to(device)
        return moved if isinstance(moved, nn.Parameter) else nn.Parameter(moved.detach())

    for adapter, scale in scales.items():
        if not isinstance(adapter, Adapter):
            raise InvalidArgument(f"{adapter!r:.80} is not an Adapter; load_lora reads one from a file or a folder")
        check_fit("the adapter", model.config, adapter.factors)
        if replaced := [path for path in adapter.factors if path not in matrices]:
            raise InvalidArgument(f"{replaced[0]} was replaced by another kind of module, and cannot be adapted")
        for path, (a, b) in adapter.factors.items() if scale else ():
            with torch.inference_mode(False):
                updates[path].append(LowRank(placed(a), placed(b), scale * adapter.alpha / len(a)))
    for path, matrix in matrices.items():
        matrix.set_adapters(updates[path])
