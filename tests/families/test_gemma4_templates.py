"""Gemma 4's prompts under the built-in templates and under Google's ten revisions, which the trl package ships."""

import enum
import json
import re
from importlib.metadata import distribution
from typing import Annotated, Literal

import pytest
from calls import Q, tool
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model
from transformers.utils.chat_template_utils import render_jinja_template

import gemma3n
from gemma3n.text.chat import ChatTemplate
from gemma3n.text.tools.exchanges import NO_RESULT

REVISIONS = {  # the current one is the last
    "gemma4": ["gemma4_v2", "gemma4_v3", "gemma4", "gemma4_v4", "gemma4_v5"],
    "gemma4-large": ["gemma4_v6", "gemma4_v7", "gemma4_v8", "gemma4_v9", "gemma4_v10"],
}
ASK = [{"role": "user", "content": "Go on."}]


def googles(revision):
    return distribution("trl").locate_file(f"trl/chat_templates/{revision}.jinja").read_text(encoding="utf-8")


class Speed(enum.Enum):
    """How soon it arrives."""

    OVERNIGHT = "overnight"
    ECONOMY = "economy"


class Address(BaseModel):
    postcode: Annotated[str, Field(pattern=r"^\d{5}$")]
    type: Literal["home"]


class Parcel(BaseModel):
    grams: Annotated[int, Field(gt=17)]
    contents: list["Parcel"] = []


class Shipment(BaseModel):
    """Goods on their way."""

    to: Address = Field(description="The receiver.")
    back: Address | None = None
    speed: Speed
    parcels: list[list[Parcel]]
    wrapping: Literal["paper", "cloth"] | None = None
    floor: Literal[41, 43]
    size: tuple[float, bool]
    labels: dict[Speed, set[str]]
    payer: Address | int


PLAIN = {
    "type": "object",
    "properties": {
        "type": {"type": "string", "enum": ["a", "b"], "description": "Which."},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"n": {"type": "integer"}}}},
        "Place": {"type": "object", "properties": {"x": {"type": "number", "nullable": True}}, "required": ["x"]},
    },
    "required": ["rows"],
}
TOOLS = [tool(PLAIN, "f"), tool(Shipment.model_json_schema(), "g"), {"function": {"name": "h"}}]

# The tests replace each @ by a word that occurs nowhere else.
TEXTS = st.sampled_from(["@", " @\n", [{"type": "text", "text": "@ "}, {"type": "text", "text": " @"}]])
IDS = st.sampled_from([None, "", "a", "b"])
NAMES = st.sampled_from(["f", "g", "no such tool"])
ARGUMENTS = st.sampled_from(
    ['{"b": null, "a": ["@", 1e-7, true]}', {"a b": {"c": "@"}}, "", None, "null", '{"a": "@', '["@"]', '"@"', "@"]
)
CALLS = st.fixed_dictionaries({"function": st.fixed_dictionaries({"name": NAMES, "arguments": ARGUMENTS}), "id": IDS})
MESSAGES = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "system", "developer"]), "content": TEXTS}),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": TEXTS | st.sampled_from([None, "", " "])},
        optional={"tool_calls": st.lists(CALLS, max_size=3), "reasoning_content": st.just("Hm.")},
    ),
    st.just({"role": "assistant", "content": "@", "tool_responses": [{"name": "f", "response": {"a": "@"}}]}),
    st.fixed_dictionaries({"role": st.just("tool"), "content": TEXTS}, optional={"tool_call_id": IDS, "name": NAMES}),
)


@pytest.fixture(scope="module")
def prompt(family):
    """prompt(template, messages, **options) is the text that the model reads."""
    lm = gemma3n.load(family("e4b"))
    templates = {name: ChatTemplate.find(name) for name in REVISIONS}
    templates |= {f"trl/{name}": ChatTemplate(googles(name)) for names in REVISIONS.values() for name in names}
    templates |= {f"edited/{name}": ChatTemplate("{# edited #}" + googles(name)) for name in REVISIONS["gemma4"]}

    def rendered(template, messages, **options):
        lm.runtime.reader.chosen_template = templates[template]
        return lm.tokenizer.decode(lm.encode_chat(messages, **options), special=True)

    return rendered


def with_unique_words(messages):
    first, *others = json.dumps(messages).split("@")
    words = [f"w{index}w" for index in range(len(others))]
    return json.loads(first + "".join(word + other for word, other in zip(words, others, strict=True))), words


def calling(*names, **more):
    calls = [{"id": f"id{i}", "function": {"name": name, "arguments": "{}"}} for i, name in enumerate(names)]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"id{index}", "content": content}


@pytest.mark.parametrize("builtin", REVISIONS)
@settings(max_examples=40)
@given(st.lists(MESSAGES, min_size=1, max_size=7), st.booleans(), st.booleans(), st.booleans())
def test_any_history_gives_one_whole_prompt_that_ends_in_a_reply(prompt, builtin, drawn, has_tools, thinking, keeps):
    messages, words = with_unique_words(drawn)
    options = {"tools": TOOLS if has_tools else None, "thinking": thinking}
    options["chat_template_kwargs"] = {"preserve_thinking": keeps}
    text = prompt(builtin, messages, **options)
    for revision in REVISIONS[builtin]:
        assert prompt(f"trl/{revision}", messages, **options) == text, revision
    assert [text.count(word) for word in words] == [1] * len(words)

    *closed, last = text.split("<|turn>")[1:]
    assert all(turn.endswith("<turn|>\n") and turn.count("<turn|>") == 1 for turn in closed)
    assert last.startswith("model\n") and "<turn|>" not in last
    new_turn = "model\n<|channel>thought\n<channel|>" if builtin == "gemma4-large" and not thinking else "model\n"
    after_results = "<tool_response|><|channel>thought\n" if thinking else "<tool_response|>"
    assert last == new_turn or last.endswith(after_results)
    assert text.count("<|tool_response>") == text.count("<tool_response|>") >= text.count("<|tool_call>")


@pytest.mark.parametrize("builtin", REVISIONS)
@pytest.mark.parametrize("thinking", [False, True])
def test_an_orderly_history_is_written_as_transformers_writes_it(prompt, builtin, thinking):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"rows": [{"n": 1}], "type": None}}}
    own_layout = {"tool_calls": [call], "tool_responses": [{"name": "f", "response": {"ok": True}}]}
    messages = [{"role": "system", "content": "S"}, *ASK, {"role": "assistant", "content": "A", **own_layout}, *ASK]
    messages += [{"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "ok"}, {"role": "assistant", "content": "B"}, *ASK]
    variables = {"bos_token": "<bos>", "add_generation_prompt": True, "enable_thinking": thinking}
    for end in (2, 4, 6, 7, 8):
        source = googles(REVISIONS[builtin][-1])
        (expected,), _ = render_jinja_template([messages[:end]], TOOLS[:1], chat_template=source, **variables)
        assert prompt(builtin, messages[:end], tools=TOOLS[:1], thinking=thinking) == expected


@pytest.mark.parametrize("revision", REVISIONS["gemma4"])
def test_an_edited_copy_of_any_revision_keeps_text_and_results(prompt, revision):
    text = prompt(f"edited/{revision}", [*ASK, calling("f", content="Let me look."), result(0, "noon")], tools=TOOLS)
    assert text.index("Let me look.") < text.index("call:f")
    assert text.endswith(f"<|tool_response>response:f{{value:{Q}noon{Q}}}<tool_response|>")


def test_a_reply_is_shown_as_the_model_wrote_it(prompt):
    messages = [*ASK, calling("f", content="Let me look.", reasoning_content="R"), result(0, "noon")]
    written = "model\n<|channel>thought\nR\n<channel|>Let me look.<|tool_call>call:f{}<tool_call|><|tool_response>"
    assert written in prompt("trl/gemma4_v5", messages, thinking=True)


def test_results_follow_their_calls_in_order_wherever_they_were_put(prompt):
    messages = [*ASK, calling("f", "g", "f"), result(2, "third"), result(7, "stray"), *ASK, result(0, "first")]
    shown = re.findall(r"response:(\w+)\{value:<\|\"\|>(.*?)<", prompt("gemma4", messages))
    assert shown == [("f", "first"), ("g", NO_RESULT), ("f", "third"), ("unknown", "stray")]


def test_openais_older_function_calls_are_calls(prompt):
    older = [{"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}}]
    older += [{"role": "function", "name": "f", "content": "noon"}]
    assert prompt("gemma4", [*ASK, *older]) == prompt("gemma4", [*ASK, calling("f"), result(0, "noon")])


@pytest.mark.parametrize("arguments", ['{"a": "\\ud800"}', "[" * 100 + "]" * 100, "[" * 5000])
def test_arguments_that_no_template_could_take_are_shown_as_text(prompt, arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert f"call:f{{arguments:{Q}{arguments}{Q}}}" in prompt("trl/gemma4_v5", [*ASK, call])


def test_a_begun_answer_is_not_put_into_a_thought(prompt):
    messages = [*ASK, calling("f"), result(0, "noon"), {"role": "assistant", "content": "It is"}]
    assert prompt("gemma4", messages, thinking=True, continue_final_message=True).endswith("<tool_response|>It is")


def test_all_that_pydantic_writes_is_shown(prompt):
    text = prompt("trl/gemma4_v5", ASK, tools=TOOLS[1:2])
    facts = ["Goods on their way.", "The receiver.", "How soon it arrives.", r'pattern: "^\d{5}$"', "postcode:"]
    facts += ["overnight", "cloth", "home", "exclusiveMinimum: 17", "enum: [41, 43]", "uniqueItems: true"]
    facts += ['prefixItems: [{type: "number"}, {type: "boolean"}]', 'named: "Parcel"', 'same as: "Parcel"']
    assert [fact for fact in facts if fact not in text] == []
    assert f"wrapping:{{enum:[{Q}paper{Q},{Q}cloth{Q}],nullable:true,type:{Q}STRING{Q}}}" in text
    assert "$ref" not in text and f"type:{Q}{Q}" not in text


def test_a_recursive_model_is_shown_as_the_parameters(prompt):
    assert "parameters:{properties:{contents:{" in prompt("gemma4", ASK, tools=[tool(Parcel.model_json_schema())])


def test_shared_definitions_do_not_make_the_prompt_explode(prompt):
    model = create_model("Level0", leaf=(int, ...))
    for level in range(1, 25):
        model = create_model(f"Level{level}", left=(model, ...), right=(model, ...))
    text = prompt("gemma4", ASK, tools=[tool(model.model_json_schema())])
    assert "leaf" in text and len(text) < 30_000
