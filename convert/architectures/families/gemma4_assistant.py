"""The checkpoint formats of Gemma 4's drafter. As in llama.cpp, it scores every id, so the centroids are not read."""

from collections.abc import Mapping
from typing import Any

from ....model.families.gemma4_assistant import Assistant, AssistantConfig
from ...checkpoint import Stored
from ...fields import Fields
from ..gemma4 import Gemma4Files

_MAIN_WIDTH = "backbone_hidden_size"


class AssistantFiles(Gemma4Files):
    config_class = AssistantConfig
    model_class = Assistant
    hf_model_types = ("gemma4_assistant", "gemma4_unified_assistant")
    hf_class = "Gemma4AssistantForCausalLM"
    hf_outer_keys = (_MAIN_WIDTH,)
    hf_outside = ("lm_head.", "pre_projection.", "post_projection.")
    gguf_modules = Gemma4Files.gguf_modules | {name: f"nextn.{name}" for name in ("pre_projection", "post_projection")}
    tower_types = ()

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        values = super().read_hf_config(settings.updated({"hidden_size_per_layer_input": 0}))
        return _as_drafter(values, settings.get(_MAIN_WIDTH, int, 1536))

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        return super().write_hf_config(config) | {"num_kv_shared_layers": config.layers}

    def hf_document(self, settings: dict[str, Any], config: Any) -> dict[str, Any]:
        outer = {key: settings.pop(key) for key in ("architectures", "model_type")} | {"dtype": settings["dtype"]}
        return outer | {"text_config": settings | {"model_type": "gemma4_text"}, _MAIN_WIDTH: config.main_hidden_size}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        return _as_drafter(super().read_gguf_config(keys, tensors), keys.get("embedding_length_out", int))

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        own = dict.fromkeys(("attention.shared_kv_layers", "nextn_predict_layers"), config.layers)
        return super().write_gguf_config(config) | own | {"embedding_length_out": config.main_hidden_size}

    def from_folder(self, tensors: dict[str, Stored], config: Any) -> dict[str, Stored]:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("masked_embedding.")}

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("masked_embd")}


def _as_drafter(values: dict[str, Any], main_width: int) -> dict[str, Any]:
    return values | {"main_hidden_size": main_width, "shared_kv_layers": 0, "k_as_v": False, "two_way_images": False}
