"""Optional fields of a training record that change its meaning, such as weights and tools. Each is used or refused."""

from collections.abc import Mapping
from typing import Any

from ...errors import InvalidArgument
from ...text.chat_columns import CHAT_COLUMNS
from ...text.media_columns import is_blank
from ...text.messages import standard_role

_PAIR = "is part of a preference pair, but finetune only imitates. Keep just the better reply, or use TRL's DPOTrainer"
_IDS = "belongs to tokenized data. Give the text or the messages, or use TRL's SFTTrainer"
_REFUSED = {
    **dict.fromkeys(("chosen", "rejected", "preferred_output", "non_preferred_output"), _PAIR),
    **dict.fromkeys(("input_ids", "labels", "completion_mask", "assistant_masks", "loss_mask"), _IDS),
    **dict.fromkeys(("attention_mask", "seq_lengths"), _IDS),
    "completions": 'holds steps to be judged, but finetune only imitates. Give one "completion"',
    "functions": 'is OpenAI\'s older form. Write them as "tools"',
    "function_call": 'is OpenAI\'s older form. Write it as "tool_choice"',
    "documents": "would not reach the chat template. Write them into a message",
    "chat_template": "cannot differ between records. Give it when you load the model, or as --chat-template",
}
_VERDICTS = ("label", "kto_tag")  # of unpaired preferences, in TRL and in LLaMA-Factory
_RECORD_WEIGHTS = ("weight", "sample_weight")
NAMES = {*_REFUSED, *CHAT_COLUMNS, *_VERDICTS, *_RECORD_WEIGHTS}
_MESSAGE_WEIGHTS = ("weight", "train", "training", "loss")  # OpenAI's name, Axolotl's two, and ms-swift's


def refuse_unusable(row: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if not is_blank(row.get(name)):
            raise InvalidArgument(f'"{name}" {reason}')
    for name in _RECORD_WEIGHTS:
        if not is_blank(row.get(name)) and _cell_text(row[name]) not in ("1", "1.0"):
            raise InvalidArgument(f'"{name}" cannot be used: all records count alike. Repeat or remove the record')


def refuse_bad_example(row: Mapping[str, Any]) -> None:
    """For a conversation. Beside a plain text, a label is the text's class."""
    for name in _VERDICTS:
        if _cell_text(row.get(name)) in ("false", "0", "0.0", "-1"):
            raise InvalidArgument(
                f'"{name}" marks this reply as one to avoid, but finetune would imitate it. Remove the record, '
                "or use TRL's KTOTrainer. If the column means something else, rename it"
            )


def with_weights(messages: list[Any]) -> list[Any]:
    """The messages, in which a reply that is not to be learnt has the weight 0."""
    messages = [_with_weight(message, index) for index, message in enumerate(messages)]
    replies = list(filter(is_reply, messages))
    if replies and not any(map(is_learnt, replies)):
        raise InvalidArgument("the conversation has no reply to learn from, since each has the weight 0")
    return messages


def is_reply(message: object) -> bool:
    return isinstance(message, Mapping) and standard_role(str(message.get("role"))) == "assistant"


def is_learnt(message: Mapping[str, Any]) -> bool:
    return is_reply(message) and message.get("weight") != 0


def _with_weight(message: Any, index: int) -> Any:
    if not isinstance(message, Mapping):
        return message  # which the chat template reports
    if message.get("function_call"):
        raise InvalidArgument(f'message {index} has "function_call", OpenAI\'s older form. Write it as "tool_calls"')
    if message.get("tool_responses") and message.get("content"):  # a reply is learnt only as far as its calls
        raise InvalidArgument(
            f'message {index} has both "tool_responses" and "content". Write each result as a message with the '
            'role "tool", and then the answer as a reply of its own'
        )
    if message.get("train_detail") or message.get("loss_scale") not in (None, 1):
        raise InvalidArgument(f'message {index} weighs its tokens, but a whole reply has the "weight" 0 or 1')
    for name in _MESSAGE_WEIGHTS:
        weight = message.get(name)
        if weight not in (None, 0, 1):
            raise InvalidArgument(f'the "{name}" of message {index} must be 0 or 1, not {weight!r:.40}')
        if weight == 1 and not is_reply(message):
            raise InvalidArgument(f'message {index} has "{name}": {weight}, but only replies are learnt')
        if weight == 0:
            return {**message, "weight": 0}
    return message


def _cell_text(cell: object) -> str:
    """A number or a truth value reads the same from JSON and from CSV."""
    return str(cell).strip().lower()
