"""Maps the tensor names in safetensors files to ours, whatever wrapped the model when it was saved."""

import re
from collections.abc import Iterable

from ..architectures import HFFormat
from ..checkpoint import TABLE

# Outer models, PEFT and DistributedDataParallel add prefixes. Some versions of transformers repeat them.
_PREFIX = re.compile(r"(?:(?:base_model|model|language_model|text_model|module)\.)*")
# torch.compile, FSDP and activation checkpointing can wrap a module at any depth.
_WRAPPER = re.compile(r"\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TOWER = re.compile(r"\b(?:vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder|multi_modal_projector)\.")
_COMPUTED = ("rotary_emb.inv_freq", "position_ids")


def our_name(name: str) -> str:
    """The path in our model of a tensor or module that a file names."""
    return _split(name)[1]


def is_tower(name: str) -> bool:
    """Whether the tensor belongs to a vision or audio tower."""
    return bool(_TOWER.search(name))


def without_towers(names: Iterable[str]) -> list[str]:
    return [name for name in names if not is_tower(name)]


def text_tensor_names(names: Iterable[str], architecture: HFFormat) -> dict[str, str]:
    """The file's names for the tensors of the text model, mapped to ours."""
    wanted = (name for name in without_towers(names) if not name.endswith(_COMPUTED))
    split = {name: _split(architecture.our_spelling(_WRAPPER.sub("", name))) for name in wanted}
    # The text model is whatever shares a prefix with the embedding table or the layers.
    prefixes = {prefix for prefix, ours in split.values() if ours.startswith((TABLE, "layers."))}
    # A head outside the prefix comes last. A converted folder keeps this order.
    inside = {name: ours for name, (prefix, ours) in split.items() if prefix in prefixes}
    return inside | {name: ours for name, (_, ours) in split.items() if ours.startswith(architecture.hf_outside)}


def _split(name: str) -> tuple[str, str]:
    """A name's prefix, and the rest of it."""
    unwrapped = _WRAPPER.sub("", name)
    ours = _PREFIX.sub("", unwrapped, count=1)
    return unwrapped.removesuffix(ours), ours
