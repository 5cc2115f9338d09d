"""The transformers wrapper: a `PreTrainedModel` that shares our model's modules, under transformers' names."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ...errors import InvalidArgument, ModelNotFound
from ...kernels.torch_internals import child_table
from ...model import Decoder
from ...model.arguments import check_inputs, check_labels
from ...model.loss import capped
from ..checkpoint import Checkpoint
from ..hf.config import config_json, generation_json
from ..hf.export import text_files
from .cached_attend import attend_after, cached_attend
from .head import PackedHead
from .peft_copies import require_unpacked_copies, unpack_copies


class WrapperBackbone(nn.Module):
    """The decoder up to its final norm. It shares the decoder's submodules: replacing one here replaces it there."""

    decoder: Decoder
    config: PreTrainedConfig

    def __init__(self, decoder: Decoder, config: PreTrainedConfig) -> None:
        super().__init__()
        vars(self).update(decoder=decoder, config=config)  # plain assignment would register the decoder as a submodule
        child_table(self).update({name: child for name, child in decoder.named_children() if name != "lm_head"})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in child_table(self):
            setattr(self.decoder, name, value)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        keep: Tensor | None = None,
        past_key_values: Cache | None = None,  # transformers' name for `cache`
        **_: Any,  # hints for transformers' own kernels, and what a trainer adds for the loss
    ) -> BaseModelOutputWithPast:
        decoder = self.decoder
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache
        # With gradient checkpointing, transformers' own models make no cache either.
        is_checkpointing = self.training and decoder.gradient_checkpointing
        if cache is None and use_cache and not is_checkpointing:
            cache = transformers.DynamicCache(config=self.config)
        states: list[Tensor] = []
        weights: list[Tensor] = []
        with ExitStack() as hooks:
            if output_attentions or cache is not None:  # a layer that ran twice would report twice
                hooks.enter_context(decoder.without_checkpointing())
            for layer in decoder.layers:
                if output_hidden_states:
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: states.append(args[0])))
                if output_attentions:
                    attention = layer.get_submodule("self_attn")
                    hooks.enter_context(attention.register_attention_hook("weights", weights.append))  # type: ignore[operator]
            if cache is None:
                hidden = decoder.hidden_states(input_ids, inputs_embeds, position_ids, keep, None, None, attention_mask)
            else:
                hidden = self._over_cache(cache, input_ids, inputs_embeds, position_ids, attention_mask, keep)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            cache=cache,
            hidden_states=(*states, hidden) if output_hidden_states else None,
            attentions=tuple(weights) if output_attentions else None,
        )

    def _over_cache(
        self,
        cache: Cache,
        ids: Tensor | None,
        embeddings: Tensor | None,
        positions: Tensor | None,
        mask: Tensor | None,
        keep: Tensor | None,
    ) -> Tensor:
        """The final hidden states of the new tokens, whose keys and values are added to the cache."""
        decoder = self.decoder
        if cache.is_compileable:
            raise InvalidArgument("cache must be one that grows, as the default one does, and not a static one")
        if cache.get_seq_length():
            check_inputs(decoder.config, ids, embeddings, None, keep)
            inputs = cast(Tensor, embeddings if ids is None else ids)
            batch, new = inputs.shape[:2]
            dense = attend_after(cache, decoder, batch, new, mask, keep)
            if positions is None:
                positions = dense.positions[:, -new:]
        else:  # as without a cache, where positions can pack several documents into a row
            ids, embeddings, dense = decoder.checked_inputs(ids, embeddings, positions, keep, mask)
            positions = dense.positions
            keep = dense.keep
        return decoder.hidden_states(ids, embeddings, positions, keep, partial(cached_attend, cache, dense))


class WrapperForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True

    def __init__(self, config: PreTrainedConfig, decoder: Decoder, origin: Checkpoint) -> None:
        super().__init__(config)
        self._origin = origin
        self.model = WrapperBackbone(decoder, config)
        self.lm_head = PackedHead(decoder) if getattr(decoder.lm_head, "packing", None) else decoder.lm_head
        if isinstance(self.lm_head.weight, nn.Parameter) and self.lm_head.weight is decoder.embed_tokens.weight:
            self._tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
        self.post_init()
        self.generation_config = transformers.GenerationConfig(**generation_json(origin))
        self.training = self.model.training = decoder.training

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT sets this once it has put its modules in, and before any optimizer exists
            unpack_copies(self)

    @classmethod
    def of(cls, decoder: Decoder, origin: Checkpoint) -> Self:
        settings = config_json(origin, decoder.config, "F32")
        config = transformers.AutoConfig.for_model(**settings, attn_implementation="eager")
        return cls(config, decoder, replace(origin, unused={}))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """transformers' tokenizer for the same vocabulary and chat template."""
        if self._origin.tokenizer is None:
            raise ModelNotFound("the model has no tokenizer")
        with tempfile.TemporaryDirectory() as folder:
            for name, data in text_files(self._origin, self._origin.config).items():
                Path(folder, name).write_bytes(data)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=self.config)
        tokenizer.name_or_path = ""
        return tokenizer

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast | tuple:
        decoder = self.model.decoder
        inputs = inputs_embeds if input_ids is None else input_ids
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        # Tokens without logits may skip the last layers, unless the caller asks for those layers' outputs.
        keeps_only_last = isinstance(logits_to_keep, int) and logits_to_keep != 0
        is_inspected = options.get("output_hidden_states") or options.get("output_attentions")
        is_batch = getattr(inputs, "ndim", 0) > 1  # the backbone reports any other input
        stops_early = keeps_only_last and is_batch and not is_inspected
        if stops_early:
            length = cast(Tensor, inputs).shape[1]
            options["keep"] = torch.arange(length, device=decoder.device)[kept]
        out = self.model(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **options)
        hidden = out.last_hidden_state if stops_early else out.last_hidden_state[:, kept]
        logits = capped(self.lm_head(hidden), decoder.config.logit_cap)
        loss = None
        if labels is not None:
            check_labels(labels, len(logits), logits.shape[1], logits.shape[2])
            loss = self.loss_function(logits, labels, logits.shape[2], **options)
        result = CausalLMOutputWithPast(loss, logits, out.cache, out.hidden_states, out.attentions)
        return result.to_tuple() if return_dict is False else result

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations. The weights have several types."""
        return torch.float32

    def train(self, mode: bool = True) -> Self:
        """Weights that will be trained become float32, since Adam's squared gradients vanish in float16."""
        if mode:
            require_unpacked_copies(self)
            for parameter in self.parameters():
                if parameter.requires_grad and parameter.dtype == torch.float16:
                    parameter.data = parameter.data.float()
        self.model.decoder.train(mode)
        return super().train(mode)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.decoder.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def resize_token_embeddings(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(
            "the vocabulary of a wrapped model cannot be resized. lm.to_transformers() gives a copy that can"
        )

    def init_weights(self) -> None:
        """Does nothing: the weights are the loaded model's."""

    def tie_weights(self, *_: Any, **__: Any) -> None:
        """Does nothing: the loaded model has tied its weights already."""

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.model.decoder.gradient_checkpointing

    def _set_gradient_checkpointing(self, enable: bool = True, *_: Any, **__: Any) -> None:
        self.model.decoder.gradient_checkpointing = enable

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.model.decoder._apply(fn, recurse)  # a packed head is not among this model's children
        return super()._apply(fn, recurse)
