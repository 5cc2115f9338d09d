"""Which keys of a batch job's line are options, which are refused, and which are a data set's own columns."""

import difflib
from collections.abc import Mapping
from typing import Any

from ..engine.options import PER_REQUEST
from ..errors import InvalidArgument
from ..text.chat_options import ChatOptions
from ..text.media_columns import is_blank

CHAT_OPTIONS = tuple(ChatOptions.__annotations__)
OPTIONS = (*PER_REQUEST, *CHAT_OPTIONS)

# Other interfaces' names for an option. As with the options, a near miss counts too.
_OTHER_SPELLINGS = (
    "n",
    "max_new_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "num_predict",
    "response_format",
    "json_schema",
    "stop_sequences",
    "stop_strings",
    "system",
    "system_prompt",
    "enable_thinking",
    "reasoning_effort",
)
# Settings of OpenAI, transformers, vLLM, Ollama and llama.cpp that no line can have, each with its value for "off".
_UNSUPPORTED: dict[str, object] = {
    "add_generation_prompt": True,
    "bad_words": None,
    "beams": 1,
    "best_of": 1,
    "chat_template": None,
    "context_shift": False,
    "do_sample": None,
    "documents": None,
    "dry_multiplier": 0,
    "echo": False,
    "function_call": "none",
    "functions": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "history": None,
    "instructions": None,
    "length_penalty": 1,
    "max_length": None,
    "min_new_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "previous_response_id": None,
    "prompt_logprobs": None,
    "special": False,
    "stop_token_ids": None,
    "structured_outputs": None,
    "suffix": None,
    "think": None,
    "top_a": 0,
    "truncation": "disabled",
    "typical_p": 1,
    "verbosity": None,
    "web_search_options": None,
    "xtc_probability": 0,
}
# As objects, these hold further settings. As text or lists, they are common names for a data set's columns.
_NESTING = (
    "extra_body",
    "generation_config",
    "generation_kwargs",
    "parameters",
    "reasoning",
    "sampling_params",
    "text",
)
_NEAR_MISS = 0.9  # difflib's ratio


def check_keys(record: Mapping[str, Any]) -> None:
    """Refuses a key that would be ignored against its author's intent."""
    if isinstance(record.get("body"), Mapping):
        raise InvalidArgument(
            'this is a request for the Batch API of OpenAI. Write the fields of its "body" as the line itself, '
            'and its "custom_id" as "id"'
        )
    for key, value in record.items():
        if key not in OPTIONS and _is_setting(key.lower().replace("-", "_"), value):
            raise InvalidArgument(
                f"there is no option {key!r}; a line can set {', '.join(OPTIONS)}. "
                "If it is only a column of your data, rename it"
            )
    penalties = [record[name] for name in ("repetition_penalty", "repeat_penalty") if name in record]
    if penalties and penalties[0] != penalties[-1]:
        raise InvalidArgument("repeat_penalty is another name for repetition_penalty, but their values differ")


def _is_setting(name: str, value: object) -> bool:
    if name in _UNSUPPORTED:
        return not is_blank(value) and value != _UNSUPPORTED[name]
    if name in _NESTING:
        return isinstance(value, Mapping) and bool(value)
    if name == "options":  # Ollama's settings, or the choices of a question
        return isinstance(value, Mapping) and not value.keys().isdisjoint({*OPTIONS, "num_predict"})
    if name == "format":  # Ollama's schema, or a data set's own word
        return value == "json" or isinstance(value, Mapping)
    if name == "logprobs":  # every result has them, but a number asks for top_logprobs
        return type(value) is int and value > 0
    return bool(difflib.get_close_matches(name, OPTIONS + _OTHER_SPELLINGS, cutoff=_NEAR_MISS))
