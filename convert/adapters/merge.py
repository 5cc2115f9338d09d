"""Merges adapters into a checkpoint, with the whole weights and the chat template that they bring."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...errors import BadCheckpoint, InvalidArgument
from ...files.reading import user_path
from ...model import Config
from ..architectures import architecture_of
from ..checkpoint import HEAD, TABLE, Checkpoint, Factors, Stored
from ..fitting import fit_to_model, tensor_shapes
from ..norm_shift import shifted
from .adapter import FilePath, read_contents
from .lora import adapted_template, with_updates


def merged(checkpoint: Checkpoint, scales: Mapping[FilePath, float], text_only: bool = False) -> Checkpoint:
    """The checkpoint with each adapter merged at its scale. As in PEFT, a scale does not apply to whole weights.

    text_only: whether the user has chosen to leave the towers out.
    """
    adapters = [(user_path(path), read_contents(path, checkpoint, text_only), scale) for path, scale in scales.items()]
    updates: list[tuple[str, Factors]] = []
    replaced_by: dict[str, Path] = {}
    for path, adapter, scale in adapters:
        for module, (a, b) in adapter.factors.items():
            updates.append((module, Factors(a, b * (scale * adapter.alpha / len(a)))))
        if scale and adapter.whole_weights:
            shared = sorted(adapter.whole_weights.keys() & replaced_by.keys())
            if shared:
                raise InvalidArgument(f"{replaced_by[shared[0]]} and {path} both replace {shared[0]}. Merge only one")
            replaced_by |= dict.fromkeys(adapter.whole_weights, path)
            checkpoint = _with_whole_weights(path, checkpoint, adapter.whole_weights)
    templates = [adapter.chat_template for _, adapter, scale in adapters if scale]
    return replace(
        with_updates(checkpoint, updates),
        chat_template=adapted_template(checkpoint.chat_template, templates),
        files=(*checkpoint.files, *(path for path, _, _ in adapters)),
    )


def _with_whole_weights(origin: Path, checkpoint: Checkpoint, weights: dict[str, Stored]) -> Checkpoint:
    config = checkpoint.config
    shapes = tensor_shapes(replace(config, tied_head=False))
    weights = {name: _fitted(origin, config, name, weight, shapes.get(name)) for name, weight in weights.items()}
    weights, norms = shifted(config, weights)
    # A tied head keeps the old table unless it is replaced too. It stays tied if the two end up equal.
    old_head = checkpoint.tensors.get(HEAD, checkpoint.tensors[TABLE])
    tensors = checkpoint.tensors | {HEAD: old_head} | weights
    config, tensors = fit_to_model(origin, config, tensors, file_name=str)
    return replace(checkpoint, config=config, tensors=tensors, unshifted_norms=checkpoint.unshifted_norms | norms)


def _fitted(origin: Path, config: Config, name: str, weight: Stored, shape: tuple[int, ...] | None) -> Stored:
    """The weight in the model's `shape`. A table may lose its extra rows, and any other mismatch raises."""
    if shape is None:
        raise BadCheckpoint(f"{origin} is another model's: it replaces {name}, which this one does not have")
    if weight.shape == shape:
        return weight
    if name not in (HEAD, TABLE) or weight.shape[1:] != shape[1:]:
        raise BadCheckpoint(f"{origin} is another model's: its {name} is {list(weight.shape)}, not {list(shape)}")
    if architecture_of(config).is_longer_table(weight.shape[0], config):
        return weight[: config.vocab_size]
    raise BadCheckpoint(
        f"{origin} was trained with a vocabulary of {weight.shape[0]}, and this model has {shape[0]}. In transformers, "
        f"call resize_token_embeddings({weight.shape[0]}), save the model with the adapter's tokenizer, and merge "
        "into that"
    )
