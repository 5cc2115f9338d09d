"""OpenAI's Responses interface. A request becomes a chat, and its reply becomes items or a stream of events."""

import itertools
import time
import uuid
from typing import Annotated, Any

from pydantic import Field

from ...engine.requests import GenerationRequest
from ...engine.results import Piece
from ..problems import Problem
from .bodies import Body, ChatBody
from .replies import JSON

_AS_IN_A_CHAT = ["temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "stream"]
_AS_IN_A_CHAT += ["repetition_penalty", "repeat_penalty", "logit_bias", "stop", "parallel_tool_calls"]
_AS_IN_A_CHAT += ["stop_tokens", "min_tokens", "regex", "grammar"]
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls"}


class ResponsesBody(Body):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=-1)] | None = None
    text: dict[str, Any] = Field(default={})
    tools: list[dict[str, Any]] = Field(default=[])
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: Any = None
    stop: Any = None
    stop_tokens: list[int] | None = None
    min_tokens: int | None = None
    regex: str | None = None
    grammar: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning: dict[str, Any] = Field(default={})
    reasoning_effort: Any = None

    def as_chat(self) -> ChatBody:
        choice = self.tool_choice
        return ChatBody.of(
            {name: getattr(self, name) for name in _AS_IN_A_CHAT}
            | {
                "messages": self._messages(),
                "chat_template_kwargs": self.chat_template_kwargs,
                "reasoning": self.reasoning,
                "reasoning_effort": self.reasoning_effort,
                "max_tokens": self.max_output_tokens,
                "response_format": self._response_format(),
                "tools": list(map(_nested, self.tools)),
                "tool_choice": choice if isinstance(choice, str) else _nested(choice),
            }
        )

    def _response_format(self) -> Any:
        form = self.text.get("format")
        if isinstance(form, dict) and form.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
        return form or None

    def _messages(self) -> list[JSON]:
        messages: list[JSON] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        thought = ""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in items:
            match item.get("type", "message"):
                case "message":
                    messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
                case "function_call":
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append({"role": "assistant", "content": ""})
                    messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
                    if thought:
                        messages[-1]["reasoning_content"] = thought
                    thought = ""
                case "function_call_output":
                    result = _content(item.get("output"))
                    messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
                case "reasoning":
                    content = item.get("content")
                    parts = content if isinstance(content, list) else []
                    thought = "".join(str(part.get("text")) for part in parts if isinstance(part, dict))
                case other:
                    raise Problem(400, f"input items of the type {other!s:.60} are not supported here", "input")
        return messages


def _nested(tool: JSON) -> JSON:
    if tool.get("type") != "function":
        raise Problem(400, f"only functions are supported as tools, not {tool.get('type')!s:.60}", "tools")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _content(content: Any) -> Any:
    def part(given: Any) -> Any:
        match given:
            case {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
                return {"type": "text", "text": text}
            case {"type": "input_image"}:
                return {"type": "image_url", "image_url": given.get("image_url")}
        return given

    return list(map(part, content)) if isinstance(content, list) else content


class ResponseReply:
    """Its output is any reasoning, a message, unless that would be empty beside calls, and an item for each call."""

    def __init__(self, model: str, request: GenerationRequest, body: ResponsesBody) -> None:
        self._request = request
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()  # of the events
        echoed = body.model_dump(include=_ECHOED)
        self._head = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= echoed | {"error": None, "incomplete_details": None, "store": False}
        self._text: str | None = None  # streamed so far, while the message is open
        self._reasoning: str | None = None  # likewise
        self._items = self._calls = 0  # that a stream has finished

    def whole(self) -> JSON:
        result = self._request.result
        is_cut = result.finish_reason == "length"
        output = []
        if result.reasoning:
            output.append(self._thought(result.reasoning))
        if result.text or not result.tool_calls:
            output.append(self._message(result.text, "completed"))
        output += map(_call_item, result.tool_calls)
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"reasoning_tokens": self._request.reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.tokens),
        }
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": usage,
        }

    def opening(self) -> list[JSON]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def chunks(self, index: int, piece: Piece) -> list[JSON]:
        events = self._reasoning_events(piece)
        self._calls += len(piece.tool_calls)
        if self._text is None and (piece.text or (piece.result and not self._calls)):
            self._text = ""
            empty = self._message("", "in_progress")
            events += [self._item_event("added", empty | {"content": []})]
            events += [self._text_event("content_part.added", part=empty["content"][0])]
        if self._text is not None and piece.text:
            self._text += piece.text
            events += [self._text_event("output_text.delta", delta=piece.text, logprobs=[])]
        if self._text is not None and (piece.tool_calls or piece.result):
            message = self._message(self._text, "completed")
            events += [self._text_event("output_text.done", text=self._text, logprobs=[])]
            events += [self._text_event("content_part.done", part=message["content"][0])]
            events += [self._item_event("done", message)]
            self._text = None
        for item in map(_call_item, piece.tool_calls):
            about = {"item_id": item["id"], "output_index": self._items}
            events += [self._item_event("added", item | {"arguments": "", "status": "in_progress"})]
            events += [self._event("function_call_arguments.delta", **about, delta=item["arguments"])]
            events += [
                self._event("function_call_arguments.done", **about, name=item["name"], arguments=item["arguments"])
            ]
            events += [self._item_event("done", item)]
        return events

    def closing(self) -> list[JSON | str]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, problem: Problem) -> JSON:
        error = {"code": "server_error" if problem.status >= 500 else "invalid_prompt", "message": str(problem)}
        return self._event("failed", response=self._head | {"status": "failed", "output": [], "error": error})

    def _reasoning_events(self, piece: Piece) -> list[JSON]:
        """Only what comes before the answer can be streamed."""
        events = []
        about = {"item_id": f"rs_{self._key}", "output_index": 0, "content_index": 0}
        if piece.reasoning and not self._items and self._text is None:
            if self._reasoning is None:
                events += [self._item_event("added", self._thought("") | {"content": []})]
                self._reasoning = ""
            self._reasoning += piece.reasoning
            events += [self._event("reasoning_text.delta", **about, delta=piece.reasoning)]
        if self._reasoning is not None and (piece.text or piece.tool_calls or piece.result):
            events += [self._event("reasoning_text.done", **about, text=self._reasoning)]
            events += [self._item_event("done", self._thought(self._reasoning))]
            self._reasoning = None
        return events

    def _thought(self, text: str) -> JSON:
        content = [{"type": "reasoning_text", "text": text}]
        return {"type": "reasoning", "id": f"rs_{self._key}", "summary": [], "content": content}

    def _message(self, text: str, status: str) -> JSON:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "id": f"msg_{self._key}", "status": status, "role": "assistant", "content": content}

    def _event(self, kind: str, **fields: Any) -> JSON:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, kind: str, **fields: Any) -> JSON:
        return self._event(kind, item_id=f"msg_{self._key}", output_index=self._items, content_index=0, **fields)

    def _item_event(self, state: str, item: JSON) -> JSON:
        event = self._event(f"output_item.{state}", output_index=self._items, item=item)
        if state == "done":
            self._items += 1
        return event


def _call_item(call: JSON) -> JSON:
    item = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
    return item | call["function"]
