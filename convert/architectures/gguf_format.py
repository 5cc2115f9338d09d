"""The members of an `Architecture` that describe its GGUF files. convert/gguf/ and convert/quantize/ call them."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ...errors import UnsupportedModel
from ...model import Config
from ..checkpoint import Stored
from ..fields import Fields
from ..selection import Selection
from . import gguf_keys
from .common import CommonFormat


class GGUFFormat(CommonFormat):
    # Metadata. The keys go without the architecture's prefix.

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        """The config's fields. The tensors have GGUF's names."""
        values = gguf_keys.read(keys, tensors, self.assumed)
        values["attention_scale"] = keys.get("attention.scale", float, self.assumed_scale(values))
        return values

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        """The keys that llama.cpp's converter writes, and any others that `read_gguf_config` needs."""
        keys = gguf_keys.write(config, self.assumed)
        if config.attention_scale != self.assumed_scale(vars(config)):
            keys["attention.scale"] = float(config.attention_scale)
        return keys

    def assumed_scale(self, values: Mapping[str, Any]) -> float:
        """The attention scale that llama.cpp gives a model whose config has these fields."""
        return max(values["head_dim"], 1) ** -0.5

    # The tokenizer

    gguf_tokenizer: ClassVar[str | None] = None  # llama.cpp's name for it, if the architecture has its own kind
    adds_space_prefix: ClassVar[bool] = True  # the default for a SentencePiece vocabulary

    def tokenizer_keys(self, config: Any) -> dict[str, Any]:
        """Settings of the model that GGUF keeps under "tokenizer.ggml.", without that prefix."""
        return {}

    # Tensor names

    gguf_modules: ClassVar[dict[str, str]] = {  # by module path, without "layers.N." or a trailing list index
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
    gguf_stacks: ClassVar[tuple[str, ...]] = ()  # GGUF's 3-D tensors that hold the matrices of a list of modules
    # Tensors that llama.cpp requires but never uses. Each is mapped to a tensor that is copied in its place.
    gguf_copies: ClassVar[dict[str, str]] = {}

    def gguf_name(self, name: str) -> str:
        """GGUF's name for a tensor, or for a module's weight."""
        module = re.sub(r"\.(weight|bias)$", "", name)
        in_layer = re.fullmatch(r"layers\.(\d+)\.(.+)", module)
        if in_layer:
            prefix = f"blk.{in_layer[1]}."
            key = in_layer[2]
        else:
            prefix = ""
            key = re.sub(r"\.\d+$", "", module)
        if key not in self.gguf_modules:
            raise UnsupportedModel(f"GGUF has no name for {name}: {type(self).__name__}.gguf_modules lacks {key!r}")
        stem = prefix + self.gguf_modules[key]
        if self.gguf_modules[key].endswith((".scale", ".weight")):
            return stem
        return stem + (".bias" if name.endswith(".bias") else ".weight")

    # Tensor values

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """Joins, splits, renames or drops a file's tensors to give those that `gguf_name` names."""
        return tensors

    def for_gguf(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        """The same model, with its tensors joined or split as llama.cpp expects."""
        return config, tensors

    def gguf_row_order(self, name: str, rows: int, config: Any) -> Tensor | None:
        """If GGUF reorders this matrix's rows, our index for each of its rows: [rows]. Adapters are reordered too."""
        return None

    def tensor_for_gguf(self, tensor: Selection, config: Any) -> Selection:
        """The rows of one tensor, as they are written."""
        order = self.gguf_row_order(tensor.name, tensor.shape[0], config)
        return tensor if order is None else tensor.with_rows(order)

    def padded(self, config: Any) -> Config:
        """The config of a model with tables as long as llama.cpp requires. The added rows are written as zeros."""
        return config

    def padding_keys(self, config: Any) -> dict[str, Any]:
        """Keys of our own that tell `unpadded` which rows are padding."""
        return {}

    def unpadded(self, config: Any, tensors: dict[str, Stored], keys: Fields) -> tuple[Config, dict[str, Stored]]:
        """A model that was just read, without the rows that `padded` added."""
        return config, tensors

    # Files from other converters, such as Ollama's

    def repaired(self, metadata: Fields, tensors: Mapping[str, Stored]) -> Fields | None:
        """If the file is in another program's dialect, all its metadata as llama.cpp's converter would write it."""
        return None

    def is_known_tuned(self, metadata: Fields) -> bool:
        """Whether a file without a chat template is known to hold an instruction-tuned model."""
        return False

    # Quantizing

    never_quantized: ClassVar[tuple[str, ...]] = ()  # llama.cpp's mixes skip GGUF names that contain one of these

    def mixed_type(self, gguf_name: str, kind: str, config: Any) -> str:
        """The type of a matrix in a mix such as Q4_K_M. `kind` is what the rules for all architectures choose."""
        return kind

    # What llama.cpp can run

    # llama.cpp loads but never applies the adapters of matrices whose paths contain one of these.
    llama_cpp_never_adapts: ClassVar[tuple[str, ...]] = ()

    def takes_adapter_for(self, gguf_architecture: str) -> bool:
        """Whether an adapter GGUF that names this architecture fits."""
        return gguf_architecture == self.name

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        """The assumptions of llama.cpp that this model breaks, as phrases to follow "It assumes".

        If there are any, the file is marked so that llama.cpp refuses it.
        """
        broken = []
        if len(set(config.ffn_widths)) != 1:
            broken.append("one FFN width for all layers")
        scale = self.assumed_scale(vars(config))
        if not math.isclose(config.attention_scale, scale, rel_tol=1e-6):
            broken.append(f"an attention scale of {scale:.4g}")
        return broken
