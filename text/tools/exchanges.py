"""Tool calls and results for Gemma 4's templates, arranged so that all are shown and the reply's turn stays open.

Those templates write a message's text after its results and then end the turn, drop a result that follows no call,
and refuse arguments that are not an object. The model sees no ids, so it pairs results with calls by their order.
"""

from dataclasses import dataclass, field

from ..messages import Message, text_of
from .history import in_plain_turns

NO_RESULT = "No result was given."
_THOUGHT_KEYS = ("reasoning", "reasoning_content")


@dataclass
class _Exchange:
    """A message, and the results that belong after it."""

    message: Message
    results: dict[int, Message] = field(default_factory=dict)  # by the index of the call
    strays: list[Message] = field(default_factory=list)  # the results that answer no call

    @property
    def calls(self) -> list[Message]:
        """The calls that tool messages must answer. Empty if the message holds its own results, as Google's do."""
        return [] if self.message.get("tool_responses") else self.message.get("tool_calls", [])


def as_gemma4_turns(messages: list[Message], ask: bool, keeps_thoughts: bool) -> list[Message]:
    """ask: whether a reply is to follow. keeps_thoughts: whether the reasoning before earlier calls is shown."""
    exchanges = _exchanges(messages)
    last_question = max((i for i, each in enumerate(exchanges) if each.message.get("role") == "user"), default=-1)
    turns: list[Message] = []
    for index, exchange in enumerate(exchanges):
        message = exchange.message
        if not exchange.calls:
            turns += _without_open_calls(message)
            turns += in_plain_turns(exchange.strays, None)
            continue
        calling = message | {"role": "assistant", "content": "", "tool_calls": _numbered(exchange.calls)}
        if text_of(message["content"]).strip():
            words = {"role": message["role"], "content": message["content"]}
            # The templates keep an earlier turn's reasoning only in a message with calls.
            if not (keeps_thoughts and index < last_question):
                words |= {key: calling.pop(key) for key in _THOUGHT_KEYS if key in calling}
            turns.append(words)
        turns.append(calling)
        awaits_results = exchange is exchanges[-1] and not (ask or exchange.results or exchange.strays)
        if not awaits_results:
            turns += _results(exchange)
    return turns


def with_embedded_results(turns: list[Message]) -> list[Message]:
    """For a template that descends from Google's first, which reads results only from the message with the calls."""
    embedded: list[Message] = []
    for turn in turns:
        if turn["role"] == "tool":
            response = {"name": turn["name"], "response": text_of(turn["content"])}
            embedded[-1].setdefault("tool_responses", []).append(response)
        else:
            embedded.append(dict(turn))
    return embedded


def _without_open_calls(message: Message) -> list[Message]:
    if "tool_calls" in message:
        message = message | {"tool_calls": _numbered(message["tool_calls"])}
    if message.get("tool_responses") and text_of(message["content"]).strip():  # here the text follows the results
        return [message | {"content": ""}, {"role": message["role"], "content": message["content"]}]
    return [message] if message else []


def _exchanges(messages: list[Message]) -> list[_Exchange]:
    exchanges = [_Exchange({})]  # the first takes the results that come before any message
    # The open calls by id. Ids need not be unique, so each has a stack, with the next call to be answered on top.
    unanswered: dict[str, list[tuple[_Exchange, int]]] = {}
    for message in messages:
        if message["role"] != "tool":
            exchange = _Exchange(message)
            exchanges.append(exchange)
            for index, call in reversed(list(enumerate(exchange.calls))):
                if call.get("id"):
                    unanswered.setdefault(str(call["id"]), []).append((exchange, index))
        elif waiting := unanswered.get(str(message.get("tool_call_id"))):
            exchange, index = waiting.pop()
            exchange.results[index] = message
        else:
            exchanges[-1].strays.append(message)
    for exchange in exchanges:
        _pair_without_ids(exchange)
    return exchanges


def _pair_without_ids(exchange: _Exchange) -> None:
    """Gives each stray result to the first open call that neither an id nor a name rules out."""
    open_calls = {index: call for index, call in enumerate(exchange.calls) if index not in exchange.results}
    strays = exchange.strays
    exchange.strays = []
    for result in strays:
        index = next((index for index, call in open_calls.items() if _may_answer(result, call)), None)
        if index is None:
            exchange.strays.append(result)
        else:
            exchange.results[index] = result
            del open_calls[index]


def _may_answer(result: Message, call: Message) -> bool:
    if result.get("tool_call_id") and call.get("id"):
        return False  # equal ids have been paired already
    return not result.get("name") or result["name"] == call["function"]["name"]


def _numbered(calls: list[Message]) -> list[Message]:
    """With their indices as ids, and with an object as their arguments."""
    numbered = []
    for index, call in enumerate(calls):
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, dict):
            arguments = {"arguments": arguments}
        numbered.append({"id": str(index), "type": "function", "function": {"name": name, "arguments": arguments}})
    return numbered


def _results(exchange: _Exchange) -> list[Message]:
    """One for each call, in the order of the calls, and then the strays."""
    results = []
    for index, call in enumerate(exchange.calls):
        content = exchange.results[index]["content"] if index in exchange.results else NO_RESULT
        name = call["function"]["name"]
        results.append({"role": "tool", "tool_call_id": str(index), "name": name, "content": content})
    for stray in exchange.strays:
        results.append(stray | {"tool_call_id": "none", "name": str(stray.get("name") or "unknown")})
    return results
