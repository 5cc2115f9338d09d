"""The members of an `Architecture` that the readers and writers of both file formats use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument
from ...model import Backbone, Config
from ...text.embedding import PoolingConfig
from ..checkpoint import Checkpoint
from .assumed import Assumed

_KV_TENSOR = re.compile(r"layers\.(\d{1,9})\.self_attn\.(?:k_proj|v_proj|k_norm)\.weight")


class CommonFormat:
    config_class: ClassVar[type[Config]]
    model_class: ClassVar[Callable[..., Backbone]]  # takes the config

    assumed: ClassVar[Assumed] = Assumed()  # the settings that a file may leave out
    always_adds_bos: ClassVar[bool] = False  # whatever the tokenizer's files say
    always_adds_eos: ClassVar[bool] = False
    usual_pooling_config: ClassVar[PoolingConfig] = PoolingConfig()  # for embeddings, if the file has none
    # A tensor stays float32 if its name, ours or GGUF's, contains one of these. Vectors always do.
    always_float32: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        """The architecture's name, which is also its name in GGUF."""
        return self.config_class.architecture

    def make_config(self, origin: object, values: Mapping[str, Any]) -> Config:
        """The config with these fields. If they are invalid, the error blames the file `origin`."""
        try:
            return self.config_class(**values)
        except InvalidArgument as error:
            raise BadCheckpoint(f"{origin} describes an impossible model: {error}") from None

    def is_unused(self, name: str, config: Any) -> bool:
        """Whether a file may have this tensor though the model has none, like K and V in a layer that shares KV."""
        match = _KV_TENSOR.fullmatch(name)
        if match is None:
            return False
        layer = int(match[1])
        return layer < config.layers and config.kv_source(layer) != layer

    def as_stored(self, tensor: Tensor) -> Tensor:
        """One of the model's tensors, in the shape that a checkpoint has it in."""
        return tensor

    def with_unused(self, config: Any) -> Config:
        """The config of a model that also has the tensors for which `is_unused` is true."""
        return replace(config, shared_kv_layers=0, shares_kv=())

    def usual_template(self, config: Any) -> str:
        """The name of the built-in chat template for an instruction-tuned model whose file has none."""
        return "gemma"

    def completed(self, checkpoint: Checkpoint) -> Checkpoint:
        """Makes final changes to a checkpoint, after all of it has been read."""
        return checkpoint
