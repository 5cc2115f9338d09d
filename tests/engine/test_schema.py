"""Output that follows a JSON schema, judged by the jsonschema package."""

import json

import jsonschema
import pydantic
import pytest

import gemma3n
from gemma3n.api.cli import main

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["glad", "triste à mourir", "🦙"]},
        "phone": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}-[0-9]{4}$"}, {"type": "null"}]},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "mood", "hobbies"],
    "additionalProperties": False,
}
ASK = [{"role": "user", "content": "Invent a person, and describe them in JSON."}]


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def assert_valid(results):
    for result in results:
        jsonschema.validate(json.loads(result.text), PERSON)
        assert result.finish_reason == "stop"
    assert len({result.text for result in results}) > len(results) // 2


@pytest.mark.slow
def test_even_a_toy_and_a_random_model_follow_it(demo, exact):
    assert_valid(demo.chat(ASK, schema=PERSON, n=10, seed=0))
    assert_valid(exact.generate("x", schema=json.dumps(PERSON), n=4, seed=0, top_k=0, temperature=2))


@pytest.mark.download
def test_smollm_validates_in_50_of_50_sampled_runs():
    results = gemma3n.load("HuggingFaceTB/SmolLM2-135M-Instruct").chat(ASK, schema=PERSON, n=50, seed=0, temperature=1)
    print(*(result.text for result in results[:3]), sep="\n")
    assert len(results) == 50
    assert_valid(results)


@pytest.mark.slow
def test_the_text_is_the_same_streamed_drafted_or_preempted(demo):
    expected = demo.chat(ASK, schema=PERSON, seed=1, n=4)
    assert "".join(piece.text for piece in demo.stream(ASK, schema=PERSON, seed=1, draft="ngram")) == expected[0].text
    crowded = gemma3n.load("demo", capacity=max(r.prompt_tokens + len(r.tokens) for r in expected))
    assert [r.text for r in crowded.chat(ASK, schema=PERSON, seed=1, n=4)] == [r.text for r in expected]


def test_a_value_that_could_go_on_ends_at_a_stop_token(demo):
    results = demo.generate("x", schema={"type": "integer", "maximum": 999, "minimum": 0}, n=20, seed=0, temperature=9)
    assert all(0 <= json.loads(result.text) <= 999 and result.finish_reason == "stop" for result in results)
    assert demo.generate("x", schema=PERSON, max_tokens=3).finish_reason == "length"


def test_a_pydantic_class_is_a_schema(demo):
    class Answer(pydantic.BaseModel, extra="forbid"):
        sure: bool

    assert isinstance(Answer.model_validate_json(demo.generate("x", schema=Answer).text), Answer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": "{"}, "not valid JSON"),
        ({"schema": [1]}, "not list"),
        ({"schema": {"enum": {1}}}, "not valid JSON"),
        ({"schema": {"type": "text"}}, "cannot be used"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"schema": {"$ref": "#/nowhere"}}, "cannot be used"),
        ({"schema": {"name": "x", "description": "y", "schema": PERSON}}, 'only the value of "schema"'),
        ({"schema": {"enum": [2**53 + 1]}}, "exact only up to"),
        ({"schema": chain(5000)}, "more than 10000 values"),
        ({"schema": chain(250)}, "add up to 1006"),
        ({"schema": {}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_schema_is_refused_before_any_work(demo, options, cause):
    with pytest.raises(gemma3n.InvalidArgument, match=cause):
        demo.stream("x", **options)


def test_the_flag_takes_a_file_or_the_schema_itself(tmp_path, capsys):
    (tmp_path / "s.json").write_bytes(json.dumps(PERSON, indent=1).replace("\n", "\r\n").encode("utf-16"))
    for given in (str(tmp_path / "s.json"), json.dumps(PERSON)):
        assert main(["generate", "Who?", "-m", "demo", "--seed", "1", "--json-schema", given]) == 0
    from_file, inline = capsys.readouterr().out.splitlines()
    assert from_file == inline
    jsonschema.validate(json.loads(inline), PERSON)
