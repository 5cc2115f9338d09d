"""Sampled drafts, seeds, stop tokens, regular expressions, grammars and scoring in pairs."""

import re
import subprocess
import sys

import pytest
import torch
from checkpoints import random_ids

import gemma3n

IDS = random_ids(30)
SEEDED = {"seed": 3, "max_tokens": 40, "ignore_eos": True}


@pytest.mark.parametrize("options", [{}, {"top_k": 0, "top_p": 1}, {"temperature": 1.5, "repetition_penalty": 1.3}])
def test_a_model_accepts_its_own_sampled_drafts(demo, options):
    found = demo.generate("ROMEO:", draft=gemma3n.load("demo"), **SEEDED, **options)
    assert found.accepted_tokens > 0.9 * found.drafted_tokens > 0
    assert found.tokens == demo.generate("ROMEO:", **SEEDED, **options).tokens


def test_a_worse_draft_gives_the_same_text(demo):
    found = demo.generate("ROMEO:", draft=demo.slice(ffn_widths=64), **SEEDED)
    assert 0 < found.accepted_tokens < found.drafted_tokens
    assert found.tokens == demo.generate("ROMEO:", **SEEDED).tokens


def test_without_a_seed_sampling_follows_torch(demo):
    def texts(seed):
        torch.manual_seed(seed)
        return [demo.generate("ROMEO:", max_tokens=12).text for _ in range(2)]

    first = texts(0)
    assert first == texts(0) != texts(1) and first[0] != first[1]


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_stop_tokens_and_min_tokens(demo, draft):
    free = demo.generate("ROMEO:", **SEEDED)
    assert free.stop_token is None
    stop = free.tokens[9]
    first = free.tokens.index(stop)
    found = demo.generate("ROMEO:", stop_tokens=[stop], draft=draft, **SEEDED)
    assert (found.tokens, found.finish_reason, found.stop_token) == (free.tokens[:first], "stop", stop)

    eos = min(demo.tokenizer.stop_ids)
    for count in (0, 1, 7):
        found = demo.generate("ROMEO:", logit_bias={eos: 100}, min_tokens=count, draft=draft)
        assert (len(found.tokens), found.stop_token) == (count, eos)


@pytest.mark.parametrize("pattern", [r"[0-9]{4}", r"(yes|no), my (lord|lady)\.", re.compile("ay+e", re.IGNORECASE)])
def test_a_regex_is_matched(demo, pattern):
    for each in demo.generate("ROMEO:", regex=pattern, n=6, seed=0, max_tokens=200):
        assert each.finish_reason == "stop" and re.fullmatch(pattern, each.text)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: sum "."\nsum: DIGIT | "(" sum "+" DIGIT ")"\nDIGIT: /[1-3]/',
        'root ::= s "."\ns ::= d | "(" s "+" d ")"\nd ::= [1-3]',
    ],
    ids=["Lark", "GBNF"],
)
def test_a_grammar_is_followed(demo, grammar):
    for each in demo.generate("ROMEO:", grammar=grammar, n=8, seed=0, temperature=5, top_p=1, top_k=0):
        opened, closed = re.fullmatch(r"(\(*)[1-3]((?:\+[1-3]\))*)\.", each.text).groups()
        assert len(opened) == closed.count(")")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": ""}, "not empty"),
        ({"regex": "a", "schema": {"type": "string"}}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"grammar": "grammar.lark"}, "has rules such as"),
        ({"grammar": "start: missing"}, "grammar cannot be used.*missing"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used.*missing"),
        ({"stop_tokens": ["."]}, "stop_tokens"),
        ({"stop_tokens": [10**7]}, "stop_tokens has the token id"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens is 9"),
    ],
)
def test_misuse(demo, options, message):
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        demo.generate("ROMEO:", **options)


DEEP = """
import json, threading, gemma3n
def chain(count, rule, name):
    return "\\n".join(rule.format(f"{name}{i}", f"{name}{i + 1}") for i in range(count))
references = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1900)} | {"d1900": {}}
nested = "{0}: " + "(" * 25 + '"a" {1}' + ")?" * 25
cases = [
    {"regex": "(" * 40_000 + "a" + ")" * 40_000},
    {"regex": "a" + "?" * 90_000},
    {"regex": "a?" * 45_000},
    {"grammar": "start: " + "(" * 40_000 + '"a"' + ")" * 40_000},
    {"grammar": "root ::= " + "(" * 40_000 + '"a"' + ")" * 40_000},
    {"grammar": "start: %json " + json.dumps({"$ref": "#/$defs/d0", "$defs": references}, separators=",:")},
    {"grammar": "start: A0\\n" + chain(498, nested, "A") + '\\nA498: "a"'},
    {"grammar": "start: a0\\n" + chain(498, nested, "a") + '\\na498: "a"'},
    {"grammar": "start: A0\\n" + chain(498, '{}: ((("a" {})?)?)?', "A") + '\\nA498: "a"'},
    {"grammar": "start: A0\\n" + chain(5000, '{}: "a" {}', "A") + '\\nA5000: "a"'},
    {"grammar": "start: " + "%lark { start: " * 5000 + '"a"' + " }" * 5000},
]
lm = gemma3n.load("demo")
def run():
    for number, case in enumerate(cases):
        print(number, flush=True)
        try:
            lm.generate("a", max_tokens=2, **case)
        except gemma3n.InvalidArgument:
            pass
    print("done")
threading.Thread(target=run).start()
"""


@pytest.mark.slow
def test_no_grammar_overflows_the_stack():
    result = subprocess.run([sys.executable, "-P", "-c", DEEP], capture_output=True, text=True, timeout=300)
    assert result.stdout.endswith("done\n"), result.stdout + result.stderr[-2000:]


def test_scoring_in_pairs(exact, demo):
    prompts, continuations = [IDS[:5], IDS[3:20], IDS[:1]], [IDS[20:], IDS[:2], IDS[7:8]]
    expected = [exact.score(*pair, per_token=True) for pair in zip(prompts, continuations, strict=True)]
    assert exact.score(prompts, continuations, pairs=True, per_token=True) == expected
    chat = [{"role": "user", "content": "Who comes?"}]
    assert demo.score([chat, "ROMEO:"], ["I.", " Ay"], pairs=True) == [
        demo.score(chat, "I."),
        demo.score("ROMEO:", " Ay"),
    ]
    for bad in [(prompts, continuations[:2]), ("a", ["b"]), (chat, ["b"])]:
        with pytest.raises(gemma3n.InvalidArgument, match="of one length"):
            exact.score(*bad, pairs=True)


@pytest.mark.slow
def test_a_program_may_end_with_streams_open():
    program = """
import sys, gemma3n
sys.outlives_the_modules = lambda: None
lm = gemma3n.load("demo")
streams = [lm.stream("a"), lm.stream("a", context=lm.context())]
print(len(list(map(next, streams))))
"""
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr) == ("2\n", "")


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (r'root ::= "\u00e9" [\u00e9] "\U0001F600\u0022" # "\u', 'éé😀"'),
        (r'root ::= "a\[\\u00e9" [\]]', r"a[\u00e9]"),
        ('root ::= start a A a-b aB\nstart ::= "start"\na ::= "1"\nA ::= "2"\na-b ::= "3"\naB ::= "4"', "start1234"),
    ],
)
def test_gbnf_escapes_and_names(demo, grammar, text):
    assert demo.generate("ROMEO:", grammar=grammar).text == text
