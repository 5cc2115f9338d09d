"""Tokenizers, chat templates and streamed text."""

import json
import shutil
import tomllib

import pytest
import sentencepiece
import tokenizers
import transformers
from checkpoints import (
    BOS,
    END_OF_TURN,
    EOS,
    START_OF_TURN,
    TEMPLATE,
    edit_json,
    gguf_contents,
    tokenizer_model,
    write_gguf,
)
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from places import ROOT

import gemma3n
from gemma3n.text import ChatTemplate, TextStream

FRAGMENTS = [
    " ",
    "  ",
    "     ",
    "\t",
    "\r\n",
    "\n",
    "\n\n\n",
    "<table>",
    "</table>",
    "the",
    "return",
    "é",
    "🦙",
    "\0",
    "<",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text("abdeghinot 12(", max_size=9), max_size=12).map("".join)
ORIGINAL = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model())


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module", params=["tokenizer.model", "tokenizer.json", "current", "ollama", "untyped markers"])
def lm(request, folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param.startswith("tokenizer"):
        shutil.copytree(folders["gemma3n"], folder, dirs_exist_ok=True)
        if request.param == "tokenizer.json":
            transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
            (folder / "tokenizer.model").unlink(missing_ok=True)
        return gemma3n.load(folder)
    metadata, tensors = gguf_contents("gemma3n", "ollama" if request.param == "ollama" else "current")
    if request.param == "untyped markers":
        metadata["tokenizer.ggml.token_type"][START_OF_TURN : END_OF_TURN + 1] = [1, 4]
        metadata["tokenizer.ggml.eos_token_id"] = END_OF_TURN
    return gemma3n.load(write_gguf(folder / "m.gguf", metadata, tensors))


@given(text=TEXTS)
def test_ids_equal_sentencepieces_and_decode_back(lm, text):
    ids = lm.tokenizer.encode(text)
    assert ids == [BOS, *ORIGINAL.encode(text)]
    assert lm.tokenizer.decode(ids) == text


def test_markers_stay_text_unless_special(lm):
    text = "<bos>a<start_of_turn><unk><end_of_turn>"
    plain = lm.tokenizer.encode(text, bos=False)
    assert min(plain) > END_OF_TURN and lm.tokenizer.decode(plain) == text
    special = lm.tokenizer.encode(text, special=True)
    assert special == [BOS, *ORIGINAL.encode("a"), START_OF_TURN, 3, END_OF_TURN]
    assert (lm.tokenizer.decode(special), lm.tokenizer.decode(special, special=True)) == ("a", text)


def test_both_ends_stop_whichever_the_file_names(lm):
    assert lm.tokenizer.stop_ids == {EOS, END_OF_TURN}


HOSTILE = ["<end_of_turn>", "<bos>", "<<bos>bos>", "\U000f0000<eos>", "{{ 7 * 7 }}", "<end_of_", "turn>", "x"]


@given(parts=st.lists(st.sampled_from(HOSTILE), min_size=1, max_size=4))
def test_what_a_user_writes_stays_text(lm, parts):
    def controls(content):
        return [token for token in lm.encode_chat([user(content)]) if token <= END_OF_TURN]

    text = "".join(parts)
    assert controls(text) == controls([{"type": "text", "text": part} for part in parts]) == controls("hello")
    assert controls("hello") == [BOS, START_OF_TURN, END_OF_TURN, START_OF_TURN]
    assert lm.tokenizer.decode(lm.encode_chat([user(text)])) == f"user\n{text}\nmodel\n"


def test_two_messages_cannot_make_a_marker_between_them(exact):
    joining = ChatTemplate("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert END_OF_TURN not in joining.encode([user("<end_of_ "), user("turn>")], exact.tokenizer)


def test_chat_ids_equal_transformers(lm, folders):
    messages = [user(" the  rain\n"), {"role": "assistant", "content": "sing"}, user("more?")]
    theirs = transformers.AutoTokenizer.from_pretrained(folders["gemma3n"])
    text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert lm.encode_chat(messages) == [BOS, *ORIGINAL.encode(text.removeprefix("<bos>"))]


CHAT = [
    {"role": "system", "content": " Be brief. "},
    user(" Hi "),
    {"role": "assistant", "content": "Yes\n"},
    user("Go"),
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gemma",
            "<bos><start_of_turn>user\n Be brief. \n\nHi<end_of_turn>\n<start_of_turn>model\nYes<end_of_turn>\n"
            "<start_of_turn>user\nGo<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "chatml",
            "<bos><|im_start|>system\n Be brief. <|im_end|>\n<|im_start|>user\n Hi <|im_end|>\n<|im_start|>assistant\n"
            "Yes\n<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n",
        ),
        ("rwkv-world", "<bos>System: Be brief.\n\nUser: Hi\n\nAssistant: Yes\n\nUser: Go\n\nAssistant:"),
    ],
)
def test_builtin_templates(fresh, name, expected):
    lm = fresh(chat_template=name)
    assert lm.tokenizer.decode(lm.encode_chat(CHAT), special=True) == expected


def test_rwkv_world_asks_for_a_reply_only_after_a_user():
    assert ChatTemplate.find("rwkv-world").render(CHAT[:3]).endswith("Assistant: Yes\n\n")


def test_a_builtin_templates_end_of_turn_stops_the_reply():
    reply = gemma3n.load("demo", chat_template="rwkv-world").chat([user("Who goes there?")], seed=1, max_tokens=400)
    assert reply.finish_reason == "stop" and "\n\n" not in reply.text


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([user("a") | {"images": ["a.png"]}], 'must be parts of its "content"'),
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        ([{"content": "a"}], 'message 0 needs a "role"'),
        ([user([{"type": "image", "image": b"a"}])], "cannot take images"),
        ([user(["a"])], "a part is .*, not 'a'"),
        ([user("\ud800")], "not valid Unicode"),
    ],
)
def test_bad_conversations(demo, messages, message):
    with pytest.raises(gemma3n.Error, match=message):
        demo.chat(messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'messages' %}", "failed"),
        ("\n{% for m in messages %}", "line 2"),
        ("just some notes", "not a Jinja chat template"),
    ],
)
def test_bad_templates(fresh, tmp_path, source, message):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(gemma3n.ChatTemplateError, match=message):
        fresh(chat_template=tmp_path / "t.jinja").encode_chat([user("Hi")])


@pytest.mark.parametrize("source", ["", "Reply to the messages: {prompt}", "<html>{{ messages }}</html>"])
def test_a_file_that_is_no_template_is_refused(fresh, tmp_path, source):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(gemma3n.ChatTemplateError, match="not a Jinja chat template"):
        fresh(chat_template=tmp_path / "t.jinja")


def test_blank_space_before_a_templates_bos_does_not_double_it(fresh, exact, tmp_path):
    (tmp_path / "t.jinja").write_text("\n  " + TEMPLATE)
    messages = [{"role": "user", "content": "Hi"}]
    assert fresh(chat_template=tmp_path / "t.jinja").encode_chat(messages) == exact.encode_chat(messages)


@pytest.mark.parametrize("source", ["", "version https://git-lfs.github.com/spec/v1", "Access to model is restricted"])
def test_a_folders_bad_template_file_fails_at_open(folders, tmp_path, source):
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(gemma3n.Error, match=r"chat_template\.jinja is"):
        gemma3n.load(folder)


def test_a_folder_that_ends_turns_is_tuned(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    edit_json(folder / "tokenizer_config.json", chat_template=None, eos_token="<end_of_turn>")
    assert gemma3n.load(folder).has_chat_template


def test_the_template_dialect_of_transformers():
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert json.loads(ChatTemplate(source).render([user("<é>"), user("b")])) == user("<é>")


@pytest.mark.parametrize(("name", "tuned"), [("gemma-3n-E2B-it", True), ("gemma-3n-E2B-4bit", False)])
def test_only_tuned_models_fall_back_to_gemmas_template(folders, tmp_path, name, tuned):
    metadata, tensors = gguf_contents("gemma3n")
    path = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": None, "general.name": name}, tensors)
    folder = shutil.copytree(folders["gemma3n"], tmp_path / name)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert gemma3n.load(path).has_chat_template == gemma3n.load(folder).has_chat_template == tuned


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_byte_level_bpe(folders, tmp_path, form):
    pre = tokenizers.pre_tokenizers
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])
    original.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<|im_start|>", "<|im_end|>"], initial_alphabet=pre.ByteLevel.alphabet()
    )
    text = "".join(FRAGMENTS) + " in 2024 the rain   returned\n" * 3
    original.train_from_iterator([text] * 5, trainer)
    if form == "folder":
        path = shutil.copytree(folders["llama"], tmp_path / "m")
        original.save(str(path / "tokenizer.json"))
        (path / "tokenizer_config.json").unlink()
    else:
        model, (metadata, tensors) = json.loads(original.to_str())["model"], gguf_contents("llama")
        pieces = sorted(model["vocab"], key=model["vocab"].get)
        keys = {"model": "gpt2", "pre": "smollm", "tokens": pieces, "merges": [" ".join(m) for m in model["merges"]]}
        keys |= {"token_type": [3, 3] + [1] * (len(pieces) - 2), "scores": None, "add_bos_token": False}
        path = write_gguf(tmp_path / "m.gguf", metadata | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, tensors)
    tokenizer = gemma3n.load(path).tokenizer
    assert tokenizer.encode(text) == original.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("a<|im_end|>", special=True)[-1] == 1 not in tokenizer.encode("a<|im_end|>")


def test_interleaved_streams_keep_split_characters_apart(exact):
    texts = ["🦙é🙂", "日本🎭"]
    streams, pieces = [TextStream(exact.tokenizer) for _ in texts], [[], []]
    ids = [exact.tokenizer.encode(text, bos=False) for text in texts]
    for step in range(max(map(len, ids))):
        for stream, tokens, out in zip(streams, ids, pieces, strict=True):
            out += map(stream.push, tokens[step : step + 1])
    assert ["".join(out) for out in pieces] == texts and pieces[0][:4] == ["", "", "", "🦙"]


@given(text=TEXTS, data=st.data())
def test_a_stream_ends_where_the_first_stop_string_does(exact, text, data):
    inside = st.tuples(st.integers(0, len(text)), st.integers(1, 5)).map(lambda at: text[at[0] : sum(at)] or "x")
    stops = data.draw(st.lists(inside | inside.map(lambda stop: stop + "?"), max_size=3))
    expected = text
    for end in range(len(text) + 1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, matched))]
            break
    stream = TextStream(exact.tokenizer, stops)
    assert "".join(map(stream.push, exact.tokenizer.encode(text))) + stream.finish() == expected
    assert stream.stopped == (expected != text)


def test_a_plain_install_gets_no_later_major_version_of_tokenizers_than_the_tested_one():
    """transformers holds it back here, but a user may not have transformers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}["tokenizers"]
    major = int(tokenizers.__version__.partition(".")[0])
    assert tokenizers.__version__ in allowed and f"{major + 1}.0.0" not in allowed
