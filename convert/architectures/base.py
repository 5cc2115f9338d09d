"""What files can say about an architecture. The defaults describe a plain pre-norm transformer."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ...model import Backbone, Config
from ...text.embedding import PoolingConfig
from ..checkpoint import Checkpoint, Stored
from ..fields import Fields
from ..selection import Selection
from . import gguf_keys, hf_keys
from .assumed import Assumed
from .name_map import NameMap


class NamedSlice(NamedTuple):
    pruned: tuple[int, ...]
    ffn_width: int
    check: Callable[[Config], None]  # raises unless this is the model that it is cut from


class Architecture:
    """A subclass sets the first four attributes, and overrides whatever else its files do differently.

    Our tensor names are the module paths, which are mostly Hugging Face's too. A method's `name` is one of those,
    unless it is called `gguf_name`.
    """

    config_class: ClassVar[type[Config]]
    model_class: ClassVar[Callable[..., Backbone]]  # takes the config
    hf_model_types: ClassVar[tuple[str, ...]]  # a text-only folder gets the first
    hf_class: ClassVar[str]

    @property
    def name(self) -> str:
        """Ours, and GGUF's."""
        return self.config_class.architecture

    # Settings

    assumed: ClassVar[Assumed] = Assumed()
    # transformers leaves a value out of a nested config when it equals its default.
    hf_defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    hf_activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")  # the key, and the one value that the model has
    hf_sampling: ClassVar[Mapping[str, float]] = {}  # for a generation_config.json, where the source gives none
    hf_layers_key: ClassVar[str] = "num_hidden_layers"
    hf_outer_keys: ClassVar[tuple[str, ...]] = ()  # settings that stand beside a nested text_config
    hf_needs_whole_heads: ClassVar[bool] = False  # whether transformers refuses heads that do not divide the width

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        """The config's fields, from the text model's part of config.json."""
        return hf_keys.read(settings, self.assumed, self.hf_activation)

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        return hf_keys.write(config, self.hf_activation)

    def hf_document(self, settings: dict[str, Any], config: Any) -> dict[str, Any]:
        """All of config.json, from the text model's part."""
        return settings

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        """The config's fields. The keys go without the architecture's prefix, and the tensors by GGUF's names."""
        values = gguf_keys.read(keys, tensors, self.assumed)
        return values | {"attention_scale": keys.get("attention.scale", float, self.assumed_scale(values))}

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        """The keys that llama.cpp's converter writes, and any more that reading needs to find this config."""
        keys = gguf_keys.write(config, self.assumed)
        if config.attention_scale != self.assumed_scale(vars(config)):
            keys["attention.scale"] = float(config.attention_scale)
        return keys

    def assumed_scale(self, values: Mapping[str, Any]) -> float:
        """The attention scale that llama.cpp gives a model whose config has these fields."""
        return max(values["head_dim"], 1) ** -0.5

    def make_config(self, origin: object, values: Mapping[str, Any]) -> Config:
        try:
            return self.config_class(**values)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{origin} describes an impossible model: {error}") from None

    # Tensors

    hf_names: ClassVar[NameMap] = NameMap()  # where a folder's names are not ours
    hf_outside: ClassVar[tuple[str, ...]] = ("lm_head.",)  # how the names begin that do not get `hf_prefix`
    hf_wrapper: ClassVar[str] = ""  # before the names in a model with a head, unless that is "model."
    gguf_modules: ClassVar[dict[str, str]] = {  # by module path, less "layers.N." and any index in a list
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    gguf_stacks: ClassVar[tuple[str, ...]] = ()  # GGUF's names for 3-D tensors that hold a list of modules each
    gguf_copies: ClassVar[dict[str, str]] = {}  # tensors that llama.cpp wants and never uses, with one to copy for each
    row_table: ClassVar[str | None] = None  # a table so large that it stays mapped, is read by row and takes no adapter
    # How the names end of the weights that queries are proportional to. Where config.json has no key for the attention
    # scale, a folder holds that scale in them.
    query_weights: ClassVar[tuple[str, ...]] = ()

    def hf_prefix(self, config: Any) -> str:
        return "model."

    def hf_name(self, name: str, config: Any) -> str:
        """In a text-only folder."""
        return ("" if name.startswith(self.hf_outside) else self.hf_prefix(config)) + self.hf_names.theirs(name)

    def our_spelling(self, name: str) -> str:
        """For a tensor's name in a folder. Its prefix stays."""
        return self.hf_names.ours(name.removeprefix(self.hf_wrapper))

    def gguf_name(self, name: str) -> str:
        """GGUF's name for a tensor, or for a module's weight."""
        module, suffix = re.sub(r"\.(weight|bias)$", "", name), ".bias" if name.endswith(".bias") else ".weight"
        layer = re.fullmatch(r"layers\.(\d+)\.(.+)", module)
        prefix, key = (f"blk.{layer[1]}.", layer[2]) if layer else ("", re.sub(r"\.\d+$", "", module))
        if key not in self.gguf_modules:
            raise UnsupportedModel(f"GGUF has no name for {name}: {type(self).__name__}.gguf_modules lacks {key!r}")
        stem = self.gguf_modules[key]
        return prefix + stem + ("" if stem.endswith((".scale", ".weight")) else suffix)

    def from_folder(self, tensors: dict[str, Stored], config: Any) -> dict[str, Stored]:
        """The model's tensors from a folder's, which have our spelling already."""
        return tensors

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """A GGUF's tensors as `gguf_name` calls them."""
        return tensors

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        """The same model in the arrangement that transformers wants."""
        return config, tensors

    def for_gguf(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        """Likewise, for llama.cpp."""
        return config, tensors

    def gguf_row_order(self, name: str, rows: int, config: Any) -> Tensor | None:
        """If GGUF moves this matrix's rows, the index in ours of each row there: [rows]. Adapters move alike."""
        return None

    def is_shifted(self, name: str) -> bool:
        """Whether a folder stores this weight less one."""
        return False

    def is_unused(self, name: str, config: Any) -> bool:
        """Whether a file may have this tensor though the model has none, as with the K and V of a sharing layer."""
        match = re.fullmatch(r"layers\.(\d{1,9})\.self_attn\.(?:k_proj|v_proj|k_norm)\.weight", name)
        return bool(match and int(match[1]) < config.layers and config.kv_source(int(match[1])) != int(match[1]))

    def with_unused(self, config: Any) -> Config:
        """The config of a model that has those tensors too."""
        return replace(config, shared_kv_layers=0)

    def tensor_for_gguf(self, tensor: Selection, config: Any) -> Selection:
        order = self.gguf_row_order(tensor.name, tensor.shape[0], config)
        return tensor if order is None else tensor.with_rows(order)

    def padded(self, config: Any) -> Config:
        """The config of a model with tables as long as llama.cpp requires. The added rows are written as zeros."""
        return config

    def padding_keys(self, config: Any) -> dict[str, Any]:
        """GGUF keys of our own, by which `unpadded` knows the padding."""
        return {}

    def unpadded(self, config: Any, tensors: dict[str, Stored], keys: Fields) -> tuple[Config, dict[str, Stored]]:
        """A model that was just read from a GGUF, less the rows that were added for llama.cpp."""
        return config, tensors

    # Tokenizers and dialects

    always_adds_bos: ClassVar[bool] = False  # whatever the tokenizer's files say
    always_adds_eos: ClassVar[bool] = False
    gguf_tokenizer: ClassVar[str | None] = None  # llama.cpp's name for its tokenizer, if that is a kind of its own
    adds_space_prefix: ClassVar[bool] = True  # where a GGUF's SentencePiece vocabulary does not say
    usual_markers: ClassVar[dict[str, str]] = {}  # defaults for tokenizer_config.json

    def tokenizer_keys(self, config: Any) -> dict[str, Any]:
        """GGUF keys that stand with the tokenizer's, without their prefix."""
        return {}

    def completed(self, checkpoint: Checkpoint) -> Checkpoint:
        """The last word on what was read, in either format."""
        return checkpoint

    def repaired(self, metadata: Fields, tensors: Mapping[str, Stored]) -> Fields | None:
        """If a GGUF is in another program's dialect, all its metadata as llama.cpp's converter would have it."""
        return None

    def is_known_tuned(self, metadata: Fields) -> bool:
        """Whether a GGUF without a chat template is known to be of a chat model."""
        return False

    def usual_template(self, config: Any) -> str:
        """The built-in template for a tuned model whose file has none."""
        return "gemma"

    usual_pooling_config: ClassVar[PoolingConfig] = PoolingConfig()  # for embeddings, where a file says nothing

    # Quantizing

    never_quantized: ClassVar[tuple[str, ...]] = ()  # parts of the GGUF names that llama.cpp's mixes pass over
    always_float32: ClassVar[tuple[str, ...]] = ()  # parts of names, in both formats; vectors always are

    def mixed_type(self, gguf_name: str, kind: str, config: Any) -> str:
        """The type of a matrix in a mix, given the one that the rules for all architectures choose."""
        return kind

    # Slicing

    named_slices: ClassVar[Mapping[str, NamedSlice]] = {}

    def with_layers(self, config: Any, kept: list[int]) -> dict[str, Any]:
        """The config's fields that change when only these layers are kept, other than the FFN widths."""
        return {
            "sliding": tuple(config.sliding[layer] for layer in kept),
            "sparsity_quantiles": tuple(q for layer, q in enumerate(config.sparsity_quantiles) if layer in kept),
            "shared_kv_layers": sum(layer >= config.owning_layers for layer in kept),
        }

    def tensor_with_layers(self, tensor: Selection, config: Any, kept: list[int]) -> Selection:
        """A tensor outside the layers. If it has a block for each layer, only the blocks of those kept."""
        return tensor

    # Images and sound

    tower_types: ClassVar[tuple[str, ...]] = ()  # of the towers that suit it, by llama.cpp's names
    tower_hint: ClassVar[str] = ""  # for someone whose file has none

    def towers_of_copy(self, repository: str) -> str | None:
        """For a repository with a text-only copy of a published model, one that has the original's towers."""
        return None

    # Adapters

    hf_multimodal_prefix: ClassVar[str] = "model.language_model."  # of the text model's modules, in a PEFT adapter
    unadaptable: ClassVar[tuple[str, ...]] = (".experts",)  # parts of the paths of matrices that are stacked here

    # Parts of the paths of matrices whose adapters llama.cpp loads and never applies.
    llama_cpp_never_adapts: ClassVar[tuple[str, ...]] = ()

    def takes_adapter_for(self, gguf_architecture: str) -> bool:
        return gguf_architecture == self.name

    def is_longer_table(self, rows: int, config: Any) -> bool:
        """Whether an embedding table of so many rows is this model's, with rows at the end that text never uses."""
        return False

    # Peers. A file that breaks what one of them assumes is marked, so that the peer refuses it.

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        """What llama.cpp takes for granted and this model does not satisfy, as phrases to follow "It assumes"."""
        broken = [] if len(set(config.ffn_widths)) == 1 else ["one FFN width for all layers"]
        scale = self.assumed_scale(vars(config))
        if not math.isclose(config.attention_scale, scale, rel_tol=1e-6):
            broken.append(f"an attention scale of {scale:.4g}")
        return broken

    def transformers_assumes(self, config: Any) -> list[str]:
        """Likewise, for transformers."""
        broken = [] if len(set(config.ffn_widths)) == 1 else ["one FFN width for all layers of this architecture"]
        if self.hf_needs_whole_heads and config.hidden_size % config.heads:
            broken.append("that the number of heads divides the hidden size")
        return broken
