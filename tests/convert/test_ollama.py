"""Models by their names in Ollama: the store's layouts, and each layer of a manifest."""

import copy
import hashlib
import json
import re
from importlib.resources import files

import pytest
from checkpoints import gguf_contents, random_ids, reference_logits, relative_error, write_gguf
from conversions import TEXTS, gguf_metadata, ignore_caveats, our_logits
from multimodal import asking, audio, logits, save_multimodal, sound
from serving import running

import gemma3n
from gemma3n.api.cli import main
from gemma3n.convert import downloads
from gemma3n.convert.ollama.go_template import to_jinja
from gemma3n.text import ChatTemplate

IDS = random_ids(20)
LEGACY, V2 = "manifests/registry.ollama.ai/library", "manifests-v2/ollama.com/library"
GEMMA_IN_GO = """{{- range $index, $turn := .Messages }}
{{- if eq $turn.Role "user" "system" }}<start_of_turn>user
{{ else }}<start_of_turn>model
{{ end }}{{ .Content }}<end_of_turn>
{{ if eq (len (slice $.Messages $index)) 1 }}<start_of_turn>model
{{ end }}{{ end -}}
"""


def chat(*texts):
    """Each is a role's first letter, a colon and the content."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text[2:]} for text in texts]


def prompt(lm, messages, **options):
    return lm.tokenizer.decode(lm.encode_chat(messages, **options), special=True)


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)
        metadata, tensors = gguf_contents("gemma3n", "ollama")
        self.model = write_gguf(root / "model", metadata, tensors).read_bytes()

    def blob(self, data, media_type=""):
        if not isinstance(data, bytes):
            data = (data if isinstance(data, str) else json.dumps(data)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.root / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}"}

    def manifest(self, *layers, config=None):
        listed = [self.blob(data, f"application/vnd.ollama.image.{kind}") for kind, data in layers]
        return {"config": self.blob(config or {}), "layers": listed}

    def name(self, document, library=LEGACY):
        path = self.root / library / "gemma-mine/latest"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document))
        return "gemma-mine"

    def load(self, config=None, **layers):
        return gemma3n.load(self.name(self.manifest(("model", self.model), *layers.items(), config=config)))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return Store(tmp_path / "ollama")


def assert_right(name):
    assert relative_error(our_logits(name, IDS), reference_logits("gemma3n", IDS)) < 1e-4


@pytest.mark.parametrize("form", ["plain", "listed by digest", "listed whole"])
def test_the_newer_layout_outranks_the_older(store, form):
    store.name(store.manifest(("model", b"an older model")))
    gguf = store.manifest(("model", store.model), ("license", "Terms"), ("draft", b"A drafter"))
    others = [{"digest": "sha256:" + "0" * 64}, store.blob(store.manifest(("tensor", b"for MLX")))]
    lists = {"listed by digest": [*others, store.blob(gguf)], "listed whole": [*others, gguf]}
    store.name({"manifests": lists[form]} if form in lists else gguf, V2)
    assert_right("gemma-mine")
    assert_right("Gemma-Mine:LATEST")
    assert [each.name for each in downloads()] == ["gemma-mine:latest"]


def test_a_model_in_several_blobs(store, tmp_path):
    write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), split=100)
    shards = [("model", path.read_bytes()) for path in sorted(tmp_path.glob("m-*.gguf"))]
    assert len(shards) == 2
    assert_right(store.name(store.manifest(*shards)))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"adapter": b"LoRA"}, r"an ADAPTER.*-m \S+sha256-\w+ --lora \S+sha256-"),
        ({"steering": b"new"}, "unknown kind 'steering'"),
        ({"tensor": b"for MLX"}, "safetensors"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
        ({"params": {"repeat_penalty": 1.2, "repeat_last_n": 8}}, "repeat_last_n"),
        ({"params": {"top_k": "many"}}, "top_k must be a whole number"),
    ],
)
def test_a_layer_that_cannot_be_followed_is_refused(store, layers, cause):
    with pytest.raises(gemma3n.BadCheckpoint, match=cause):
        store.load(**layers)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"template": "{{ printf `%q` .Prompt }}"}, "printf"),
        ({"template": "{{ if .Prompt }}"}, "lacks its {{ end }}"),
        ({"messages": "[{"}, "not valid JSON"),
    ],
)
def test_a_chat_layer_that_cannot_be_followed_refuses_chats_until_a_template_is_given(store, layers, cause):
    with pytest.raises(gemma3n.ChatTemplateError, match=f"{cause}.*--chat-template"):
        store.load(**layers).chat(chat("u:is"))
    assert prompt(gemma3n.load("gemma-mine", chat_template="gemma"), chat("u:is")).endswith("model\n")


@pytest.mark.parametrize(("kind", "advice"), [("params", "ollama pull gemma-mine"), ("system", "cannot read")])
def test_a_missing_blob_is_not_passed_over(store, kind, advice):
    manifest = store.manifest(("model", store.model), ("template", GEMMA_IN_GO))
    manifest["layers"].append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:" + "0" * 64})
    with pytest.raises(gemma3n.Error, match=advice):
        gemma3n.load(store.name(manifest)).chat(chat("u:is"))


@ignore_caveats
def test_the_projector_gives_the_towers(store, tmp_path):
    (tmp_path / "files").mkdir()
    model = gemma3n.convert_model(save_multimodal(tmp_path / "folder"), tmp_path / "files/m.gguf").path
    (projector,) = model.parent.glob("mmproj*")
    name = store.name(store.manifest(("model", model.read_bytes()), ("projector", projector.read_bytes())))
    question = asking(audio((sound(), 16_000)))
    expected = logits(gemma3n.load(model), question)
    for source in (name, gemma3n.convert_model(name, tmp_path / "again.gguf").path):
        assert relative_error(logits(gemma3n.load(source), question), expected) < 1e-5


@ignore_caveats
@pytest.mark.parametrize("target", ["m.gguf", "folder"])
def test_parameters_survive_conversion(store, tmp_path, target):
    demo = (files("gemma3n") / "demo.gguf").read_bytes()  # which has a temperature of its own
    params = {"temperature": 0, "seed": 7, "presence_penalty": 1.5, "num_predict": 12, "stop": ["END"]}
    gemma3n.convert_model(store.name(store.manifest(("model", demo), ("params", params))), tmp_path / target)
    found = gemma3n.load(tmp_path / target).runtime.options({})
    assert (found.temperature, found.seed, found.presence_penalty) == (0, 7, 1.5)
    assert (found.max_tokens, found.stop) == (12, ("END",))


@pytest.mark.parametrize("params", [{"num_predict": 3}, {"stop": ["e"]}])
def test_parameters_are_the_defaults_of_the_command_line_and_the_server(store, capsys, params):
    store.model = (files("gemma3n") / "demo.gguf").read_bytes()
    messages = chat("u:Who comes?")
    whole = store.load(params={"temperature": 0}).chat(messages, max_tokens=30).text
    lm = store.load(params=params | {"temperature": 0})
    expected = lm.chat(messages).text
    assert len(expected) < len(whole)
    assert main(["generate", "-m", "gemma-mine", "Who comes?"]) == 0
    assert capsys.readouterr().out.strip() == expected.strip()
    with running(lm) as server:
        _, answer = server.post("/v1/chat/completions", {"messages": messages})
    assert answer["choices"][0]["message"]["content"] == expected


def test_parameters_are_the_defaults(store):
    options = {"temperature": 2, "top_k": 5, "presence_penalty": 1.5, "seed": 7}
    plain = store.load()
    expected = plain.generate(IDS, repetition_penalty=1.3, max_tokens=12, **options)
    params = options | {"repeat_penalty": 1.3, "num_predict": 12, "num_ctx": 4096, "stop": ["<end_of_turn>"]}
    assert store.load(params=params).generate(IDS).tokens == expected.tokens
    stop = re.findall(r"\w\w", expected.text)[-1]
    assert store.load(params=params | {"stop": [stop]}).generate(IDS).text == expected.text.partition(stop)[0]


@pytest.mark.parametrize(
    "given", [{"template": GEMMA_IN_GO}, {"template": "{{ .Prompt }}", "config": {"renderer": "x"}}]
)
def test_the_models_usual_format_is_written_by_its_usual_template(store, given):
    expected = "<bos><start_of_turn>user\nthe\n\nis<end_of_turn>\n<start_of_turn>model\n"
    assert prompt(store.load(**given), chat("s:the", "u:is")) == expected


@ignore_caveats
def test_a_template_a_system_prompt_and_messages_are_used_and_survive_conversion(store, tmp_path):
    lm = store.load(
        template="{{ with .System }}[{{ . }}] {{ end }}Q: {{ .Prompt }} A: {{ .Response }}\n",
        system='Say "{{ é }}"',
        messages=chat("u:one", "a:two"),
    )
    converted = gemma3n.load(gemma3n.convert_model("gemma-mine", tmp_path / "m.gguf").path)
    for each in (lm, copy.deepcopy(lm), converted):
        assert prompt(each, chat("u:three")) == '<bos>[Say "{{ é }}"] Q: one A: two\nQ: three A: '
        assert prompt(each, chat("s:Mine", "u:three")) == "<bos>[Mine] Q: one A: two\nQ: three A: "


def test_the_system_prompt_stays_beside_tools(store):
    tool = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}
    written = prompt(store.load(template=GEMMA_IN_GO, system="Be brief."), chat("u:When?"), tools=[tool])
    assert written.count("Be brief.") == 1 and "clock" in written


@pytest.mark.parametrize(
    ("go", "expected"),
    [
        ("{{ .System }}|{{ .Prompt }}>", "S|a\n\nb>c|d>"),
        ("{{ .Prompt }}{{ if .Response }}={{ .Response }}{{ end }};", "a\n\nb=c;d"),
        ("{{ .System }}{{ range .Messages }} \n {{- /* }} */ -}} <{{ .Role | len }}>{{ end }}", "S<6><4><9><4>"),
        (
            '{{ $n := "" }}{{ range .Messages }}{{ if ne .Role "user" }}{{ $n = .Content }}{{ end }}{{ end }}{{ $n }}',
            "c",
        ),
        ("{{ $i := 7 }}{{ range $i, $m := slice .Messages 2 4 }}{{ $i }}{{ $m.Content }}{{ end }}{{ $i }}", "0c1d7"),
        (
            "{{ range $i, $_ := .Messages }}{{ if lt $i 2 }}{{ continue }}{{ end }}{{ .Content }}{{ break }}{{ end }}",
            "c",
        ),
        ('{{ if .Tools }}{{ json .Tools }}{{ else if not .Messages }}x{{ else }}{{ or "" `}}\\` }}{{ end }}', "}}\\"),
        ("{{ with .Tools }}x{{ else }}{{ (index .Messages 2).Content }}{% raw {#{{ end }}", "c{% raw {#"),
    ],
)
def test_go_templates(go, expected):
    assert ChatTemplate(to_jinja(go)).render(chat("s:S", "u:a", "u:b", "a:c", "u:d")) == expected


@ignore_caveats
def test_a_migrated_vocabulary_is_ranked_by_its_merges(folders, tmp_path):
    metadata, tensors = gguf_contents("gemma3n", "ollama")
    ids = [float(token) for token in range(len(metadata["tokenizer.ggml.tokens"]))]
    metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": ids}
    blob = write_gguf(tmp_path / "blob", metadata, tensors)
    converted = gemma3n.convert_model(blob, tmp_path / "m.gguf").path
    expected = list(map(gemma3n.load(folders["gemma3n"]).tokenizer.encode, TEXTS))
    for source in (blob, converted):
        assert list(map(gemma3n.load(source).tokenizer.encode, TEXTS)) == expected
    assert max(gguf_metadata(converted)["tokenizer.ggml.scores"][0]) <= 0


def test_a_migrated_gemma3_has_no_logit_cap(tmp_path):
    metadata, tensors = gguf_contents("gemma3")
    metadata |= {"gemma3.final_logit_softcapping": 30.0, "tokenizer.ggml.merges": ["t h"]}
    blob = write_gguf(tmp_path / "blob", metadata, tensors)
    assert relative_error(our_logits(blob, IDS), reference_logits("gemma3", IDS)) < 1e-4
