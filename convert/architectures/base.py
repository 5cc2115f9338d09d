"""`Architecture`, the base class that says how a kind of model is stored in files.

Its members are divided by who calls them:

    hf_format.py     HFFormat       reading and writing Hugging Face folders
    gguf_format.py   GGUFFormat     reading, writing and quantizing GGUF files
    common.py        CommonFormat   both of those
    this file        Architecture   slicing, towers and adapters, which depend on no format
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from ...model import Config
from ...model.config import kv_sharing_fields
from ..selection import Selection
from .gguf_format import GGUFFormat
from .hf_format import HFFormat


class NamedSlice(NamedTuple):
    """A slice that can be asked for by name, such as E2B within E4B."""

    pruned: tuple[int, ...]
    ffn_width: int
    check: Callable[[Config], None]  # raises unless the slice can be cut from this model


class Architecture(HFFormat, GGUFFormat):
    """The defaults describe a plain pre-norm transformer.

    A subclass sets `config_class`, `model_class`, `hf_model_types` and `hf_class`, and overrides whatever its files do
    differently.

    In every method, `config` is an instance of `config_class`. It is typed `Any` so that an override can name that
    class. `name` is our name for a tensor: its path in the model, which is usually Hugging Face's name too.
    """

    row_table: ClassVar[str | None] = None  # a table so large that it stays mapped, is read by row and takes no adapter

    # Slicing

    named_slices: ClassVar[Mapping[str, NamedSlice]] = {}

    def with_layers(self, config: Any, kept: list[int]) -> dict[str, Any]:
        """The config's fields that change when only these layers are kept, other than the FFN widths."""
        return {
            "sliding": tuple(config.sliding[layer] for layer in kept),
            "sparsity_quantiles": tuple(q for layer, q in enumerate(config.sparsity_quantiles) if layer in kept),
            **kv_sharing_fields([config.kv_source(layer) != layer for layer in kept]),
        }

    def tensor_with_layers(self, tensor: Selection, config: Any, kept: list[int]) -> Selection:
        """Slices a tensor outside the layers. If it has a block for each layer, only the kept layers' blocks remain."""
        return tensor

    # Towers

    tower_types: ClassVar[tuple[str, ...]] = ()  # the towers that fit the model, by llama.cpp's projector types
    tower_hint: ClassVar[str] = ""  # ends the error for a missing tower

    def towers_of_copy(self, repository: str) -> str | None:
        """If this repository holds a text-only copy of a published model, a repository with the original's towers."""
        return None

    # Adapters

    # Matrices whose paths contain one of these are stacked or split in our model, so an adapter for them cannot apply.
    unadaptable: ClassVar[tuple[str, ...]] = (".experts",)

    def is_longer_table(self, rows: int, config: Any) -> bool:
        """Whether an embedding table of so many rows is this model's, with rows at the end that text never uses."""
        return False
