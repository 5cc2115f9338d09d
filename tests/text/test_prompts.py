"""Markers in text, spare pieces, roles and content parts."""

import copy
import io
import json
import pickle
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from checkpoints import END_OF_TURN, PIECES, START_OF_TURN, TEMPLATE, edit_json, gguf_contents, write_gguf
from gguf import GGUFReader
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import gemma3n
from gemma3n.runtime import engines
from gemma3n.text import ChatTemplate, TextStream, Tokenizer
from gemma3n.text.backends.interchange import tokenizer_files
from gemma3n.text.backends.sentencepiece_backend import SentencePieceBackend
from gemma3n.text.backends.tokenizers_backend import TokenizersBackend

RENDERED = "<start_of_turn>user\nthe rain<end_of_turn>\n<start_of_turn>model\n"
GREEDY = {"max_tokens": 3, "temperature": 0}
USES = {
    "generate": lambda lm, prompt, **special: lm.generate([prompt], **GREEDY, **special)[0].logprobs,
    "stream": lambda lm, prompt, **special: list(lm.stream(prompt, **GREEDY, **special))[-1].result.logprobs,
    "score": lambda lm, prompt, **special: lm.score(prompt, "the", **special),
    "trace": lambda lm, prompt, **special: lm.trace(prompt, "norm", **special)["norm"].flatten().tolist(),
    "embed": lambda lm, prompt, **special: lm.embed(prompt, **special).tolist(),
}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def part(text, **more):
    return {"type": "text", "text": text, **more}


def written(lm, template, messages):
    return lm.tokenizer.decode(template.encode(messages, lm.tokenizer), special=True).removeprefix("<bos>")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_markers_in_a_prompt_are_tokens_on_request_and_otherwise_reported(exact, use):
    as_chat, as_text = exact.encode_chat(turns(("user", "the rain"))), exact.tokenizer.encode(RENDERED)
    assert use(exact, RENDERED, special=True) == pytest.approx(use(exact, as_chat), abs=1e-4)
    with pytest.warns(RuntimeWarning, match="<start_of_turn>, which stays text.*special=True"):
        assert use(exact, RENDERED) == pytest.approx(use(exact, as_text), abs=1e-4)
    assert use(exact, RENDERED, special=False) == pytest.approx(use(exact, as_text), abs=1e-4)
    use(exact, "a < b, <table> and <end_of_")
    with pytest.raises(gemma3n.InvalidArgument, match="special must be True or False"):
        use(exact, RENDERED, special="no")


def test_a_continuation_can_end_the_turn(exact):
    assert exact.score("a", "<end_of_turn>", special=True) == pytest.approx(exact.score("a", [END_OF_TURN]), abs=1e-4)
    with pytest.warns(RuntimeWarning, match="the continuation holds the marker <end_of_turn>"):
        assert len(exact.score("a", "<end_of_turn>", per_token=True)) > 1


@pytest.mark.filterwarnings("error")
def test_messages_and_a_servers_prompts_stay_text_in_silence(exact):
    messages = turns(("user", "<end_of_turn>"))
    assert exact.encode_chat(messages).count(END_OF_TURN) == 1
    asked = exact.encode_chat(messages, special=True)
    assert asked.count(END_OF_TURN) == 2 and exact.chat(messages, special=True, **GREEDY).prompt_tokens == len(asked)
    assert START_OF_TURN not in exact.runtime.reader.plain(RENDERED).ids


SPARE = PIECES - 1
THOUGHT = "the<unused95> rain<unused96>"  # the second is not in the vocabulary


@pytest.fixture(scope="module")
def spare_folder(folders, tmp_path_factory):
    folder = shutil.copytree(folders["gemma3n"], tmp_path_factory.mktemp("spare") / "m")
    proto = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    proto.pieces[SPARE].piece, proto.pieces[SPARE].type = "<unused95>", 4
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    return folder


@pytest.mark.parametrize("source", ["tokenizer.model", "tokenizer.json", "gguf", "folder from gguf"])
def test_an_unused_piece_is_one_id_and_is_shown(spare_folder, tmp_path, source):
    path = shutil.copytree(spare_folder, tmp_path / "m")
    expected = sentencepiece.SentencePieceProcessor(str(path / "tokenizer.model")).encode(THOUGHT)
    if source == "tokenizer.json":
        transformers.AutoTokenizer.from_pretrained(path).save_pretrained(path)
        (path / "tokenizer.model").unlink(missing_ok=True)
    if "gguf" in source:
        gemma3n.convert_model(path, path := tmp_path / "m.gguf")
        assert GGUFReader(path).fields["tokenizer.ggml.token_type"].contents(SPARE) == 3  # as llama.cpp types it
    if source == "folder from gguf":
        gemma3n.convert_model(path, path := tmp_path / "back")
    lm = gemma3n.load(path)
    assert SPARE in expected and lm.tokenizer.encode(THOUGHT, bos=False) == expected
    assert lm.tokenizer.decode(expected) == "".join(map(TextStream(lm.tokenizer).push, expected)) == THOUGHT
    assert SPARE in lm.encode_chat(turns(("user", THOUGHT)))
    with warnings.catch_warnings(action="error"):
        assert lm.generate(THOUGHT, max_tokens=0).prompt_tokens == len(expected) + 1


def test_an_unused_piece_that_ends_a_reply_is_a_marker(spare_folder, tmp_path):
    folder = shutil.copytree(spare_folder, tmp_path / "m")
    edit_json(folder / "tokenizer_config.json", eos_token="<unused95>")
    tokenizer = gemma3n.load(folder).tokenizer
    assert SPARE in tokenizer.stop_ids and SPARE not in tokenizer.encode(THOUGHT) and not tokenizer.decode([SPARE])


def test_score_adds_no_space_with_a_dummy_prefix(exact, tmp_path):
    metadata, tensors = gguf_contents("gemma3n")
    path = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.add_space_prefix": True}, tensors)
    lm, plain = gemma3n.load(path), exact.tokenizer
    assert lm.tokenizer.encode("the") == plain.encode(" the")
    for text in ("ing", " the"):
        assert lm.score("the", text, per_token=True) == lm.score("the", plain.encode(text, bos=False), per_token=True)
    # After a marker the space stays, as in llama.cpp.
    assert lm.tokenizer.encode("<bos>the", special=True) == plain.encode(" the")


def test_a_continuation_keeps_its_space_where_sentencepiece_would_strip_it():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["good morrow my lord"] * 9), model_writer=model, vocab_size=16, model_type="bpe"
    )
    tokenizer = Tokenizer(SentencePieceBackend.from_model(model.getvalue(), {}, set()), 1, [2], True)
    whole = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("my lord")
    assert tokenizer.encode("my", bos=False) + tokenizer.encode_continuation(" lord") == whole


@pytest.mark.parametrize("form", ["first", "always", "prepend"])
def test_a_tokenizer_json_adds_no_space_to_a_continuation(form):
    original = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "b": 2}, []))
    original.add_special_tokens(["<s>"])
    if form == "prepend":
        steps = tokenizers.normalizers
        original.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    else:
        original.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=form)
    tokenizer = Tokenizer(TokenizersBackend.from_json(original.to_str(), set()), None, [], False)
    assert tokenizer.encode_continuation("a b") == [1, 0, 2]
    assert tokenizer.encode("a<s>b", special=True) == original.encode("a<s>b").ids
    copied = copy.deepcopy(tokenizer)
    assert 3 not in copied.encode("<s>") + copied.encode_continuation("<s>")


def test_unigram_scores_keep_their_last_bit_when_read_copied_and_written():
    scored = [["<unk>", 0.0]] + [[f"p{n}", score] for n, score in enumerate(torch.linspace(-14, -2, 200).tolist())]
    original = tokenizers.Tokenizer(tokenizers.models.Unigram(list(map(tuple, scored)), 0))
    tokenizer = Tokenizer(TokenizersBackend.from_json(original.to_str(), set()), None, [], False)
    for other in (tokenizer, copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert json.loads(tokenizer_files(other, 16)["tokenizer.json"])["model"]["vocab"] == scored


@pytest.mark.parametrize("name", ["gemma", "chatml", "rwkv-world"])
@pytest.mark.parametrize(
    "roles", ["System User Assistant", "developer human gpt", "SYSTEM Human AI", "system user model"]
)
def test_roles_as_people_write_them(exact, name, roles):
    def prompt(system, user, assistant):
        return written(exact, ChatTemplate.find(name), turns((system, "a"), (user, "b"), (assistant, "c"), (user, "d")))

    assert prompt(*roles.split()) == prompt("system", "user", "assistant")


@pytest.mark.parametrize("template", [ChatTemplate(TEMPLATE), ChatTemplate.find("chatml"), ChatTemplate.find("gemma")])
@pytest.mark.parametrize("role", ["asistant", "content", ""])
def test_an_unknown_role_is_quoted(exact, template, role):
    with pytest.raises(gemma3n.InvalidArgument, match=f"message 1 has the role '{role}'"):
        written(exact, template, turns(("user", "a"), (role, "b")))


def test_a_rejection_quotes_the_role_that_is_out_of_turn(exact):
    with pytest.raises(gemma3n.ChatTemplateError, match=r"must alternate.*'AI', 'tool', \.\.\.\)"):
        written(exact, ChatTemplate.find("gemma"), turns(*[("user", "a"), ("AI", "b")] * 9, *[("tool", "c")] * 2))


def test_a_template_may_have_roles_of_its_own(exact):
    template = ChatTemplate("{% for m in messages if m.role in ['context', 'human'] %}{{ m.content }}{% endfor %}")
    assert written(exact, template, turns(("context", "a"), ("human", "b"))) == "ab"


def test_every_system_message_reaches_the_prompt(exact):
    messages = turns(("system", "a"), ("developer", "b"), ("user", "c"), ("model", "d"), ("system", "e"), ("user", "f"))
    gemma, chatml = ChatTemplate.find("gemma"), ChatTemplate.find("chatml")
    assert written(exact, gemma, messages) == gemma.render(
        turns(("system", "a\n\nb\n\ne"), ("user", "c"), ("assistant", "d"), ("user", "f"))
    )
    assert written(exact, chatml, messages) == chatml.render(
        turns(("system", "a\n\nb"), ("user", "c"), ("assistant", "d"), ("system", "e"), ("user", "f"))
    )
    skipping = ChatTemplate("{% for m in messages %}{{ m.content if loop.first or m.role != 'system' }}{% endfor %}")
    assert written(exact, skipping, messages) == "a\n\nb\n\necdf"


READS_PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}[{{ part.language }}:{{ part['text'] | trim }}]{% endfor %}{% endif %}{% endfor %}"
)


def test_a_template_that_reads_parts_sees_what_transformers_shows_it(exact, folders):
    messages = turns(("user", [part(" a ", language="en"), part("b")]), ("assistant", "c"))
    theirs = transformers.AutoTokenizer.from_pretrained(folders["gemma3n"])
    expected = theirs.apply_chat_template(messages, chat_template=READS_PARTS, tokenize=False)
    assert written(exact, ChatTemplate(READS_PARTS), messages) == expected == "[en:a][:b]c"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content.strip() }}",
        "{{ m.content if m.content is string else '' }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content | map(attribute='text') | join }}",
        "{{ m.content[0].text if m.role == 'assistant' else '' + m.content + '' }}",
        "{{ m.content[0].text if m.role == 'assistant' else m.content | trim }}",
    ],
)
def test_text_and_parts_both_reach_a_template_that_reads_only_one(exact, body):
    template = ChatTemplate("{% for m in messages %}" + body + "{% endfor %}")
    for content in ("<end_of_turn>", [part("<end_of_"), part("turn>")]):
        assert template.encode(turns(("user", content)), exact.tokenizer) == exact.tokenizer.encode("<end_of_turn>")


def test_no_part_of_a_system_message_is_lost(exact):
    template = ChatTemplate("{% set c = messages[0].content %}{{ c if c is string else c[0].text }}")
    assert written(exact, template, turns(("system", [part("a"), part("b")]), ("user", "c"))) == "ab"


def test_two_threads_share_one_engine(demo, monkeypatch):
    real, made, both_inside = engines.new_engine, [], threading.Barrier(2)

    def engine(*args):
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)
        made.append(real(*args))
        return made[-1]

    monkeypatch.setattr(engines, "new_engine", engine)
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda _: demo.generate("Hi", **GREEDY).tokens, range(2)))
    assert len(made) == 1
    for other in (copy.copy(demo), copy.deepcopy(demo), pickle.loads(pickle.dumps(demo))):
        assert (
            other.generate("Hi", **GREEDY).tokens == replies[0] == replies[1] and other.runtime.engine() is not made[0]
        )
