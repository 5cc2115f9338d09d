"""The repairs that Ollama makes to its own Gemma 3 files as it loads them."""

from ..fields import Fields

_OLLAMAS_OWN_KEYS = ("tokenizer.ggml.add_padding_token", "gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base")
_RENAMED = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_PER_PIECE_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_STRETCHED_CONTEXT, _ROPE_STRETCH = 131_072, 8.0
_GEMMA2_LOGIT_CAP = 30


def is_ollama_gemma3(metadata: Fields) -> bool:
    return metadata.raw("general.architecture") == "gemma3" and any(key in metadata for key in _OLLAMAS_OWN_KEYS)


def is_ollama_gemma3n(metadata: Fields) -> bool:
    return "gemma3n.rope.freq_base_local" in metadata


def repaired_gemma3(metadata: Fields, table_rows: int) -> Fields:
    """The metadata as llama.cpp's converter would have written it."""
    values = {usual: metadata.raw(own) for own, usual in _RENAMED.items()} | dict(metadata.values)
    # 4B and up stretch RoPE on their full layers. Only they have the long context, and a vision tower.
    has_long_context = metadata.get("gemma3.context_length", int) >= _STRETCHED_CONTEXT
    if has_long_context or "gemma3.mm.tokens_per_image" in metadata:
        values.setdefault("gemma3.rope.scaling.factor", _ROPE_STRETCH)
    if values.get("gemma3.final_logit_softcapping") == _GEMMA2_LOGIT_CAP:  # the converter's default, never applied
        del values["gemma3.final_logit_softcapping"]
    for key in _PER_PIECE_KEYS:  # the image token is listed, but has no row
        if isinstance(values.get(key), list):
            values[key] = values[key][:table_rows]
    return Fields(values, metadata.origin)
