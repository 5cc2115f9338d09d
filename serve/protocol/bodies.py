"""The JSON that clients send."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...engine.schema import lenient
from ...text.files import decode_text
from ...text.framing import THINKING, ChatOptions
from ...text.lines import whole_numbers
from ...text.messages import standard_role
from ...text.parts import Medium, is_inline, media_in
from ..problems import Problem
from .fields import known_fields

MAX_SAMPLES, MAX_TOP_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 128, 20, 16, 256

_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "repeat_penalty",
    "seed",
    "ignore_eos",
    "n",
)
_PENALTIES = ("frequency_penalty", "presence_penalty", "logit_bias")
_Limit = Annotated[int, Field(ge=-1)] | None


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Body(_Strict):
    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            fields = json.loads(decode_text(data, "the body"))
        except (ValueError, RecursionError) as error:
            raise Problem(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise Problem(400, "the body must be a JSON object")
        return cls.of(fields)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, neutral in (("logprobs", False), ("best_of", fields.get("n"))):
            if name in fields and (fields[name], type(fields[name])) == (neutral, type(neutral)):
                del fields[name]
        try:
            return cls.model_validate(known_fields(whole_numbers(fields), cls.model_fields))
        except ValidationError as error:
            first = error.errors()[0]
            raise Problem(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", str(first["loc"][0])) from None


class _JSONSchema(_Strict):
    value: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JSONSchema | None = None
    value: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Generating(Body):
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    n_predict: _Limit = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | list[Any] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    stop: Any = ()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    def _options(self, max_tokens: int | None, top_logprobs: int | None) -> dict[str, Any]:
        limits = [limit for limit in (self.max_completion_tokens, self.max_tokens, self.n_predict) if limit is not None]
        options = {name: getattr(self, name) for name in _SAMPLING + _PENALTIES} | {
            "stop": self._stops(),
            "schema": self._schema(),
        }
        if self.top_k == -1:  # other servers' way to say "off"
            options["top_k"] = 0
        return options | {"max_tokens": limits[0] if limits else max_tokens, "top_logprobs": top_logprobs}

    def _stops(self) -> list[str]:
        stops = self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
            raise Problem(400, f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters", "stop")
        return [stop for stop in stops if stop]

    def _schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form.type == "text":
            return None
        schema = form.json_schema.value if form.json_schema else form.value
        if form.type == "json_schema" and schema is None and not form.json_schema:
            raise Problem(400, "response_format needs json_schema", "response_format")
        is_strict = form.json_schema and form.json_schema.strict
        return {"type": "object"} if schema is None else schema if is_strict else lenient(schema)


class ChatBody(_Generating):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    thinking: bool | None = None
    reasoning_effort: Any = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Problem(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if any(message.get("function_call") for message in self.messages):
            raise Problem(400, "function_call is not supported; use tool_calls", "messages", "unsupported_parameter")
        *earlier, last = self.messages
        is_reply = standard_role(str(last.get("role"))) == "assistant" and not last.get("tool_calls")
        is_prefill = bool(earlier) and is_reply and self.response_format.type == "text"
        chat = {name: getattr(self, name) for name in ChatOptions.__annotations__}
        chat["continue_final_message"] = (
            is_prefill if self.continue_final_message is None else self.continue_final_message
        )
        if self.reasoning_effort is not None:  # which a template without a thinking mode passes over
            wish = {THINKING: self.reasoning_effort not in ("none", "minimal")}
            chat["chat_template_kwargs"] = wish | (self.chat_template_kwargs or {})
        return self._options(None, self.top_logprobs) | chat

    def inline_media(self) -> list[Medium]:
        """All of its images and sound. Any that is not inline is refused."""
        media = [each for i, m in enumerate(self.messages) for each in media_in(m.get("content"), f"message {i}")]
        return require_inline(media, "messages")


class CompletionBody(_Generating):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def options(self) -> dict[str, Any]:
        return self._options(16, self.logprobs)


class TokenizeBody(Body):
    """llama.cpp's fields, and vLLM's."""

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[int] = []


def require_inline(media: list[Medium], field: str) -> list[Medium]:
    if name := next((medium.name for medium in media if not is_inline(medium.source)), None):
        raise Problem(400, f"{name} must be inline base64: the server fetches no images or audio", field)
    return media


def text_list(value: Any, name: str, most: int) -> list[str | list[int]]:
    """OpenAI's four forms of a prompt: a text, ids, or a list of either."""
    texts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if len(texts) > most:
        raise Problem(400, f"{name} has {len(texts)} entries, and the most is {most}", name)
    if not all(isinstance(t, str) or (isinstance(t, list) and t and set(map(type, t)) == {int}) for t in texts):
        raise Problem(400, f"{name} must be a text, a non-empty list of token ids, or a list of those", name)
    return texts
