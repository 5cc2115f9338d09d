"""The members of an `Architecture` that describe its Hugging Face folders. convert/hf/ calls them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...model import Config
from ..checkpoint import Stored
from ..fields import Fields
from ..selection import Selection
from . import hf_keys
from .common import CommonFormat
from .name_map import NameMap


class HFFormat(CommonFormat):
    hf_model_types: ClassVar[tuple[str, ...]]  # a text-only folder is written with the first
    hf_class: ClassVar[str]  # the model's class in transformers

    # config.json

    # transformers leaves a value out of a nested config when it equals its default.
    hf_defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    hf_activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")  # the key, and its only supported value
    hf_layers_key: ClassVar[str] = "num_hidden_layers"
    hf_outer_keys: ClassVar[tuple[str, ...]] = ()  # settings that stand beside a nested text_config

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        """The config's fields, from the text model's part of config.json."""
        return hf_keys.read(settings, self.assumed, self.hf_activation)

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        """The text model's part of config.json."""
        return hf_keys.write(config, self.hf_activation)

    def hf_document(self, settings: dict[str, Any], config: Any) -> dict[str, Any]:
        """All of config.json, from the text model's part."""
        return settings

    # The other files of settings

    hf_sampling: ClassVar[Mapping[str, float]] = {}  # defaults for generation_config.json
    usual_markers: ClassVar[dict[str, str]] = {}  # default special tokens for tokenizer_config.json

    # Tensor names

    hf_spelling: ClassVar[NameMap] = NameMap()  # where a folder's names differ from ours
    hf_outside: ClassVar[tuple[str, ...]] = ("lm_head.",)  # names that start with these do not get `hf_prefix`
    hf_wrapper: ClassVar[str] = ""  # the prefix of the names in a model with a head, if it is not "model."
    hf_multimodal_prefix: ClassVar[str] = "model.language_model."  # replaces `hf_prefix` in a model with towers

    def hf_prefix(self, config: Any) -> str:
        return "model."

    def hf_name(self, name: str, config: Any) -> str:
        """A tensor's name in a text-only folder."""
        prefix = "" if name.startswith(self.hf_outside) else self.hf_prefix(config)
        return prefix + self.hf_spelling.theirs(name)

    def our_spelling(self, name: str) -> str:
        """Our name for a folder's tensor. A prefix such as "model." is kept."""
        return self.hf_spelling.ours(name.removeprefix(self.hf_wrapper))

    # Tensor values

    # Names that end with these are the weights to which the queries are proportional. If config.json has no key for
    # the attention scale, the scale is multiplied into them.
    query_weights: ClassVar[tuple[str, ...]] = ()

    def from_folder(self, tensors: dict[str, Stored], config: Any) -> dict[str, Stored]:
        """Joins, splits or drops a folder's tensors to give the model's. They have our names already."""
        return tensors

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        """The same model, with its tensors joined or split as transformers expects."""
        return config, tensors

    def is_shifted(self, name: str) -> bool:
        """Whether a folder stores this weight minus one."""
        return False

    # What transformers can run

    hf_needs_whole_heads: ClassVar[bool] = False  # whether the number of heads must divide the hidden size

    def transformers_assumes(self, config: Any) -> list[str]:
        """The assumptions of transformers that this model breaks, as phrases to follow "It assumes".

        If there are any, the folder is marked so that transformers refuses it.
        """
        broken = []
        if len(set(config.ffn_widths)) != 1:
            broken.append("one FFN width for all layers of this architecture")
        if config.shares_kv:
            broken.append("that the layers which share KV are the last")
        if self.hf_needs_whole_heads and config.hidden_size % config.heads:
            broken.append("that the number of heads divides the hidden size")
        return broken
