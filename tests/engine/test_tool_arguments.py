"""A call's arguments: all that the schema allows arrives unchanged, and nothing else can be written.

pydantic writes the schemas, and it and the jsonschema package judge the calls.
"""

import datetime
import decimal
import enum
import gc
import ipaddress
import json
import re
import signal
import time
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from calls import Caller, Q, tool
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model
from serving import writing

import gemma3n
from gemma3n.engine.options import Options
from gemma3n.text.tools.numbers import number_terminal
from gemma3n.text.tools.reply import CallingStream

ASK = [{"role": "user", "content": "Go on."}]


class Speed(enum.Enum):
    SLOW = "slow"
    SLOWER = "slower"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool = False


class Tree(BaseModel):
    value: int
    children: Annotated[list["Tree"], Field(max_length=2)] = []


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


TEXT = st.text(st.sampled_from('ab{}[],:"\\<|> \n\x00é日'), max_size=6)
KEYS = st.from_regex(r"[a-cé][a-c ,.{}\[\]]{0,2}(:[at1/]){0,2}", fullmatch=True)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
TREES = st.recursive(
    st.builds(Tree, value=st.integers()),
    lambda inner: st.builds(Tree, value=st.integers(), children=st.lists(inner, max_size=2)),
    max_leaves=3,
)
# Types, each with a strategy for its values.
HASHABLE = [
    (bool, st.booleans()),
    (int, st.integers()),
    (str, TEXT),
    (Speed, st.sampled_from(Speed)),
    (Literal[1, 12, "a", None], st.sampled_from([1, 12, "a", None])),
    (bounded(int, ge=-3, lt=2), st.integers(-3, 1)),
    (bounded(int, gt=2**60, le=2**63), st.integers(2**60 + 1, 2**63)),
    (bounded(int, multiple_of=5, ge=0, le=20), st.sampled_from([0, 5, 20])),
    (bounded(str, min_length=1, max_length=2000), TEXT.filter(bool)),
    (bounded(str, pattern=r"^[ab]{2}$"), st.text("ab", min_size=2, max_size=2)),
    (uuid.UUID, st.uuids()),
    (datetime.date, st.dates()),
]
OTHERS = [
    (float, FLOATS),
    (bounded(float, gt=0, le=1), st.floats(1e-320, 1)),
    (bounded(float, ge=-2.5e-7, lt=1e22), st.floats(-2.5e-7, 1e22, exclude_max=True)),
    (bounded(decimal.Decimal, max_digits=5, decimal_places=2), st.decimals(-999, 999, places=2)),
    (datetime.datetime, st.datetimes(timezones=st.sampled_from([None, datetime.UTC]))),
    (datetime.time, st.times()),
    (pydantic.UUID4, st.uuids(version=4)),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (ipaddress.IPv6Address, st.ip_addresses(v=6)),
    (Path, st.just(Path("C:\\new\\table.txt"))),
    (Any, ANYTHING),
    (Tree, TREES),
    (Annotated[Cat | Dog, Field(discriminator="kind")], st.sampled_from([Cat(kind="cat", lives=9), Dog(kind="dog")])),
    (dict[Speed, bool], st.dictionaries(st.sampled_from(Speed), st.booleans())),
    (dict[bounded(str, pattern="^a"), bool], st.dictionaries(st.sampled_from(["a", "a b"]), st.booleans())),
]
FIELD_NAMES = ["type", "description", "required", "items", "a", "a_b", "B", "xsi:type", "first name", "日"]


@st.composite
def models(draw, kinds):
    """A pydantic model, and a strategy for its instances."""
    chosen = draw(
        st.dictionaries(st.sampled_from(FIELD_NAMES), st.tuples(kinds, st.booleans()), min_size=1, max_size=3)
    )
    fields, required, optional = {}, {}, {}
    for index, (name, ((kind, values), is_required)) in enumerate(chosen.items()):
        fields[f"field{index}"] = (kind, Field(... if is_required else None, alias=name))
        (required if is_required else optional)[name] = values
    model = create_model("Model", **fields)
    return model, st.fixed_dictionaries(required, optional=optional).map(model.model_validate)


def containers(kinds):
    def as_list(kind, least, more):
        sizes = {"min_size": least, "max_size": least + more}
        return bounded(list[kind[0]], min_length=least, max_length=least + more), st.lists(kind[1], **sizes)

    def as_dict(kind, least):
        values = st.dictionaries(KEYS, kind[1], min_size=least, max_size=2)
        return bounded(dict[str, kind[0]], min_length=least, max_length=2), values

    return st.one_of(
        st.builds(as_list, kinds, st.integers(0, 2), st.integers(0, 2)),
        st.builds(as_dict, kinds, st.integers(0, 1)),
        kinds.map(lambda kind: (kind[0] | None, kind[1] | st.none())),
        st.tuples(kinds, kinds).map(lambda two: (tuple[two[0][0], two[1][0]], st.tuples(two[0][1], two[1][1]))),
        models(kinds),
    )


SETS = st.sampled_from(HASHABLE).map(lambda kind: (set[kind[0]], st.sets(kind[1], max_size=3)))
MODELS = models(st.recursive(st.sampled_from(HASHABLE + OTHERS) | SETS, containers, max_leaves=3))


@pytest.fixture(scope="module")
def gemma4(family):
    return gemma3n.load(family("e4b"), chat_template="gemma4")


@pytest.fixture(scope="module", params=["gemma4", "json"])
def caller(request, gemma4):
    return Caller(gemma4 if request.param == "gemma4" else gemma3n.load("demo"))


def shuffled(value, generator):
    if isinstance(value, dict):
        return {key: shuffled(value[key], generator) for key in generator.sample(list(value), len(value))}
    return [shuffled(item, generator) for item in value] if isinstance(value, list) else value


def one(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


@settings(max_examples=60)
@given(MODELS, st.data(), st.randoms())
def test_valid_arguments_arrive_unchanged_in_any_order(caller, drawn, data, generator):
    model, instances = drawn
    dumped = json.loads(data.draw(instances).model_dump_json(by_alias=True, exclude_unset=True))
    arguments = shuffled(dumped, generator)
    assert json.dumps(caller.written(model.model_json_schema(), arguments)) == json.dumps(arguments)


@settings(max_examples=40)
@given(MODELS, st.integers(0, 1000))
def test_whatever_can_be_written_is_valid(caller, drawn, seed):
    schema = drawn[0].model_json_schema()
    arguments = caller.sampled(schema, seed)
    if arguments is not None:
        jsonschema.validate(
            arguments, schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4", "ipv6"])
        )


@settings(max_examples=25)
@given(st.sampled_from(["integer", "number"]), st.data())
def test_numbers_are_allowed_exactly_within_their_bounds(caller, kind, data):
    numbers = st.integers() if kind == "integer" else FLOATS | st.integers(-999, 999).map(lambda n: n / 100)
    low, high = sorted(data.draw(st.lists(numbers, min_size=2, max_size=2, unique=True)))
    keywords = data.draw(st.sampled_from([("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")]))
    schema = one({"type": kind, keywords[0]: low, keywords[1]: high})
    for value in (low, high, data.draw(numbers)):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid({"a": value})
        assert caller.written(schema, {"a": value}) == ({"a": value} if is_valid else None)


@pytest.mark.parametrize(
    "pattern",
    [
        "ab",
        "^a|b$",
        "(^a+$)|(^b/$)",
        r"^(?=.*\d)(?!.*bb)[\w/]{2,3}$",
        r"^(?!^[-.]*$)-?0*(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,1}\.\d{0,1}0*$)",
        "(?i)^A[^]$]$",
        "^(a|b)*$",
        r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!@#])[A-Za-z\d!@#]{8,64}$",
        r"\bb\b",
        r"(a|\.)\B.",
    ],
)
def test_a_pattern_allows_what_python_finds_it_in(gemma4, pattern):
    caller = Caller(gemma4)
    for text in ["", "a", "ab", "bab", "b/", "a1", "bb1", "é1", "1.5", ".", "12.34", "a$", "aB3!aaaa"]:
        expected = {"a": text} if re.search(pattern, text) else None
        assert caller.written(one({"type": "string", "pattern": pattern}), {"a": text}) == expected, text


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (datetime.date, "2000-02-29", "1900-02-29"),
        (datetime.timedelta, "-P1Y2DT3.5S", "PT"),
        (pydantic.AnyUrl, "https://example.org/a?b=é#c", "example.org"),
        (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1, version=1))),
        (pydantic.IPvAnyAddress, "::ffff:1.2.3.4", "1.2.3.256"),
        (ipaddress.IPv4Interface, "10.0.0.1/8", "10.0.0.1/33"),
        (pydantic.Base64Bytes, "YQ==", "YQ="),
        (set[str], ["a", "ab", ""], ["a", "ab", "a"]),
        (set[float], [1, 10, 1.5], [1, 2, 1.0]),
        (list[set[int]], [[1, 12], [1, 12]], [[1, 12], [12, 12]]),
        (set[tuple[int, str]], [[1, "a"], [1, "b"]], [[1, "a"], [1, "a"]]),
        (dict[str, int], {"12:30": 5, "a:null": 1}, {"12:30": "a"}),
        (Literal[tuple(map(str, range(3000)))], "2999", "3000"),
        (tuple[int, str], [1, "a"], [1, "a", 2]),
        (bounded(dict[str, int], min_length=1), {"http://a": 1}, {}),
        (bounded(dict[Speed, int], min_length=1, max_length=1), {"slower": 1}, {"slow": 1, "slower": 1}),
        (dict[bounded(str, max_length=2), int], {"ab": 1}, {"abc": 1}),
        (Cat, {"lives": 1, "kind": "cat"}, {"lives": 1}),
        (create_model("Open", __config__={"extra": "allow"}, n=(int, ...)), {"m": "a", "n": 1}, {"m": 1, "n": "a"}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_pydantic_would_refuse_cannot_be_written(caller, kind, good, bad):
    model = create_model("Model", a=(kind, ...))
    model.model_validate_json(json.dumps({"a": good}))
    assert caller.written(model.model_json_schema(), {"a": good}) == {"a": good}
    assert caller.written(model.model_json_schema(), {"a": bad}) is None


def test_a_set_never_runs_into_a_dead_end(caller):
    letters = {"type": "string", "pattern": "^[ab]{2}$"}
    pairs = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    for items in (letters, pairs, {"type": "integer", "minimum": 9, "maximum": 12}, {"enum": [1, 12, "a", None]}):
        schema = one({"type": "array", "items": items, "uniqueItems": True, "minItems": 4})
        for seed in range(5):
            jsonschema.validate(caller.sampled(schema, seed), schema)


def test_a_repeated_key_does_not_count_twice(caller):
    schema = one({"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 2})
    text = caller.spelled({"a": {"k": 1, "kk": 2}})
    assert caller.written(schema, text) == {"a": {"k": 1, "kk": 2}}
    assert caller.written(schema, text.replace("kk", "k")) is None


def test_more_keys_than_the_grammar_has_bits(caller):
    properties = {f"k{index:03}": {"type": "boolean"} for index in range(100)}
    whole = dict.fromkeys(properties, True)
    backwards = dict(reversed(whole.items()))
    assert caller.written({"properties": properties, "required": ["k099", "k000"]}, backwards) == whole
    schema = {"properties": properties, "required": list(properties)[:90]}
    assert caller.written(schema, whole) == whole
    assert caller.written(schema, {key: True for key in whole if key != "k080"}) is None


def test_a_bound_does_not_make_the_grammar_long():
    assert len(number_terminal({"type": "number", "exclusiveMinimum": 0})) < 5000
    assert len(number_terminal({"type": "number", "minimum": 1})) < 5000


def test_a_recursive_model_can_be_the_parameters(caller):
    arguments = {"children": [{"children": [{"value": 3}], "value": 2}], "value": 1}
    assert caller.written(Tree.model_json_schema(), arguments) == arguments


def test_a_string_may_spell_the_quote_marker_in_ordinary_tokens(gemma4):
    caller = Caller(gemma4)
    tool_config = caller.tool_config([tool(one({"type": "string"}))])
    quote = gemma4.tokenizer.markers.ids[Q]
    encode = gemma4.tokenizer.encode_continuation
    tokens = [*encode("<|tool_call>call:f{a:", True), quote, *encode(Q, False), quote, *encode("}<tool_call|>", True)]
    stream = CallingStream(gemma4.tokenizer, (), tool_config, is_json=False)
    for token in tokens:
        stream.push(token)
    assert caller.compiler.compile(Options(tool_config=tool_config)).is_complete(tokens)
    assert json.loads(stream.calls[0]["function"]["arguments"]) == {"a": Q}


def test_gemmas_notation_in_a_vocabulary_without_its_markers():
    caller = Caller(gemma3n.load("demo", chat_template="gemma4"))
    arguments = {"a": {"b c": ['<|"', ""]}}
    assert (
        caller.written(create_model("Model", a=(dict[str, set[str]], ...)).model_json_schema(), arguments) == arguments
    )


@pytest.mark.parametrize("names", [("get", "get_weather"), ("get_weather", "get")])
def test_one_name_may_begin_another(caller, names):
    syntax = caller.syntax
    written = "".join(f"{syntax.opening}{name}{syntax.middle}{{}}{syntax.closing}" for name in names)
    tools = [tool({}, name) for name in ("get", "get_weather")]
    reply = caller.lm.chat(ASK, tools=tools, logits_processor=writing(caller.lm, written))
    assert [call["function"] for call in reply.tool_calls] == [{"name": name, "arguments": "{}"} for name in names]


def test_reading_a_call_takes_time_in_proportion_to_its_length(caller):
    tool_config, syntax = caller.tool_config([tool({"type": "object"})]), caller.syntax

    def seconds(count):
        text = syntax.opening + "f" + syntax.middle + caller.spelled({"a": {}, "b": [{"c": "}"}] * count})
        tokens, stream = (
            caller.tokenizer.encode_continuation(text, True),
            CallingStream(caller.tokenizer, (), tool_config, False),
        )
        start = time.process_time()
        for token in tokens:
            stream.push(token)
        assert len(stream.calls) == 1
        return time.process_time() - start

    assert seconds(4000) < 60 * seconds(200)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "a: no integer lies within"),
        ({"type": "text"}, "the type 'text' is none of"),
        ({"$ref": "#/$defs/Missing"}, "points to nothing"),
        ({"$ref": "#/properties/a"}, "only itself"),
        ({"type": "string", "maxLength": "9"}, "maxLength cannot be '9'"),
        ({"type": "string", "pattern": "a{2,1}"}, "repetition"),
        ({"type": "array", "items": False, "minItems": 3}, "at least 3"),
    ],
)
def test_a_faulty_schema_is_refused_with_its_tools_name(caller, schema, cause):
    with pytest.raises(gemma3n.InvalidArgument, match=f"in the parameters of g, .*{cause}"):
        caller.lm.chat(ASK, tools=[tool({}), tool(one(schema), "g")])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, TimeoutError])
def test_what_is_raised_in_llguidances_callback_reaches_the_caller(demo, monkeypatch, failure):
    schema = one({"const": "a rather long constant"}) | {"additionalProperties": False}
    constraint, tokens = Caller(demo).compiler.compile(Options(schema=json.dumps(schema))), []
    expected = constraint.copy().allowed([])

    def fail(*arguments, **options):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(type(demo.tokenizer.backend), "encode", fail)
        constraint.allowed(tokens)
    assert (constraint.allowed(tokens) == expected).all()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
def test_a_signal_at_any_moment_interrupts(demo):
    caller = Caller(demo)
    constant = one({"const": "word " * 20}) | {"additionalProperties": False}
    requests = [Options(schema=json.dumps(constant)), Options(tool_config=caller.tool_config([tool(constant)]))]
    for request in requests:
        caller.compiler.compile(request)  # which prepares the vocabulary
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python itself drops an interrupt that lands in the collector's callbacks
    try:
        for trial in range(600):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 3e-6)
                for _ in range(10_000):
                    caller.compiler.compile(requests[trial % 2]).allowed([])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()
