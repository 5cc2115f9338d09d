"""The settings in an embedder's or a reranker's folder that sentence-transformers acts on: each is used or refused."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from checkpoints import edit_json, relative_error
from conversions import ignore_caveats, prose
from families import reference
from hub_server import serving
from serving import running

import gemma3n

ABOUT, TRANSFORMER, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "pool/config.json"
TEXT, QUERY = prose()[:200], "What is a value?"
PLACES = {"Transformer": "", "Pooling": "pool"}


def with_settings(source, folder, files, modules=("Transformer", "Pooling")):
    """A copy of the folder. `files` has the keys to set in each JSON file."""
    shutil.copytree(source, folder)
    types = {kind: kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in modules}
    listed = [{"name": kind, "type": types[kind], "path": PLACES.get(kind, kind)} for kind in modules]
    if modules:
        (folder / "modules.json").write_text(json.dumps(listed))
    for name, values in ({POOLING: {}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        edit_json(folder / name, **values)
    return folder


def in_every_format(folder, tmp_path):
    as_gguf = gemma3n.convert_model(folder, tmp_path / "m.gguf").path
    sources = (folder, as_gguf, gemma3n.convert_model(as_gguf, tmp_path / "again").path)
    return [gemma3n.load(source, dtype="float32") for source in sources]


@torch.no_grad()
def states(folder, text, **options):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, **options).input_ids
    return transformers.AutoModel.from_pretrained(folder)(torch.tensor([ids])).last_hidden_state[0]


@torch.no_grad()
def logit(folder, query, document, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pair = tokenizer(query, document, return_token_type_ids=True, return_tensors="pt", **options)
    return reference("reranker")(**pair).logits[0, 0]


@ignore_caveats
def test_the_files_that_sentence_transformers_writes_today(family, tmp_path):
    files = {
        POOLING: {"pooling_mode": "lasttoken", "pooling_mode_cls_token": True, "include_prompt": False},
        ABOUT: {"prompts": {"corpus": "text: ", "query": None}, "truncate_dim": 16, "similarity_fn_name": "dot"},
        TRANSFORMER: {
            "transformer_task": "feature-extraction",
            "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
            "module_output_name": "token_embeddings",
        },
        "tokenizer_config.json": {"model_max_length": 20},
    }
    folder = with_settings(family("bert"), tmp_path / "hf", files, ("Transformer", "Pooling", "Normalize"))
    last = states(folder, "text: " + TEXT, truncation=True)[-1]
    for lm in in_every_format(folder, tmp_path):
        assert relative_error(lm.embed(TEXT, task="document", truncate=True), (last / last.norm())[:16]) < 1e-4
        found = lm.embed(TEXT, task="document", truncate=True, dimensions=32)
        assert relative_error(found, last[:32] / last[:32].norm()) < 1e-4
        assert lm.runtime.origin.pooling_config.similarity == "dot"


@ignore_caveats
def test_a_decoder_that_was_trained_to_embed_is_pooled_and_ended_as_its_folder_says(family, tmp_path):
    folder = with_settings(family("deepseek"), tmp_path / "hf", {POOLING: {"pooling_mode_lasttoken": True}})
    fast = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    fast.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    fast.save(str(folder / "tokenizer.json"))
    for lm in in_every_format(folder, tmp_path):
        assert relative_error(lm.embed(QUERY), states(folder, QUERY)[-1]) < 1e-4


@ignore_caveats
def test_berts_settings_overrule_its_tokenizer_json(family, tmp_path):
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "strip_accents": True}
    folder = with_settings(family("bert"), tmp_path / "hf", {"tokenizer_config.json": settings})
    for lm in in_every_format(folder, tmp_path):
        assert relative_error(lm.embed("The valué"), states(folder, "The valué").mean(0)) < 1e-4


def test_the_pooling_is_fetched_from_wherever_the_list_of_modules_puts_it(family, tmp_path, monkeypatch):
    folder = with_settings(family("bert"), tmp_path / "hf", {POOLING: {"pooling_mode": "cls"}})
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit({path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")})
        found = gemma3n.load("owner/repo", dtype="float32").embed(QUERY)
    assert relative_error(found, states(folder, QUERY)[0]) < 1e-4


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        ({"config.json": {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}}, ()),
        ({"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}}, ()),
        ({ABOUT: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Sigmoid"}}, ("Transformer",)),
    ],
)
def test_a_rerankers_activation(family, tmp_path, files, modules):
    folder = with_settings(family("reranker"), tmp_path / "hf", files, modules)
    expected = logit(folder, QUERY, "An object's type.").sigmoid().item()
    assert gemma3n.load(folder, dtype="float32").rerank(QUERY, ["An object's type."]) == [pytest.approx(expected, 1e-4)]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({POOLING: {"pooling_mode": ["mean", "cls"]}}, "mean and cls"),
        ({POOLING: {"pooling_mode_weightedmean_tokens": True}}, "weightedmean"),
        ({POOLING: {"include_prompt": False}, ABOUT: {"prompts": {"query": "ask: "}}}, "include_prompt"),
        ({"Normalize/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({ABOUT: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({ABOUT: {"default_prompt_name": "nothing"}}, "default_prompt_name"),
        ({ABOUT: {"truncate_dim": 0}}, "truncate_dim"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({TRANSFORMER: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}}, "pooler_output"),
        ({TRANSFORMER: {"modality_config": {"message": {"method": "forward"}}}}, "chat template"),
        ({TRANSFORMER: {"query_length": 32}}, "query_length"),
        ({TRANSFORMER: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "processing_kwargs"),
        ({TRANSFORMER: {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers"),
        ({"sentence_roberta_config.json": {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, "truncation_side"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "cls_token": "[SEP]"}}, "cls_token"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"511": {"content": "a new word"}}}}, "a new word"),
        ({"config.json": {"is_causal": True}}, "is_causal"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_its_name(family, tmp_path, files, cause):
    folder = with_settings(family("bert"), tmp_path / "hf", files, ("Transformer", "Pooling", "Normalize"))
    with pytest.raises(gemma3n.BadCheckpoint, match=cause):
        gemma3n.load(folder)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("bert", ("Transformer", "Pooling", "Dense")),
        ("bert", ("Transformer", "Normalize", "Pooling")),
        ("bert", ("custom_code.Transformer", "Pooling")),
        ("granite", ("Transformer", "Pooling", "Dense")),
        ("reranker", ("Transformer", "Pooling")),
    ],
)
def test_other_modules_are_refused(family, tmp_path, name, modules):
    with pytest.raises(gemma3n.UnsupportedModel, match=", ".join(modules)):
        gemma3n.load(with_settings(family(name), tmp_path / "hf", {}, modules))


def test_a_decoder_that_attends_both_ways_is_refused(family, tmp_path):
    with pytest.raises(gemma3n.UnsupportedModel, match="is_causal"):
        gemma3n.load(with_settings(family("granite"), tmp_path / "hf", {"config.json": {"is_causal": False}}))


@ignore_caveats
def test_a_rerankers_prompt_limit_and_activation_hold_in_every_format_and_in_the_server(family, tmp_path):
    about = {"prompts": {"query": "ask: "}, "default_prompt_name": "query", "activation_fn": "torch.nn.Tanh"}
    files = {ABOUT: about, "tokenizer_config.json": {"model_max_length": 30}}
    folder = with_settings(family("reranker"), tmp_path / "hf", files, ("Transformer",))
    expected = pytest.approx(logit(folder, "ask: " + QUERY, TEXT, truncation=True).tanh().item(), abs=1e-4)
    for lm in in_every_format(folder, tmp_path):
        assert lm.rerank(QUERY, [TEXT], truncate=True) == [expected]
    with running(lm) as server:
        _, answer = server.post("/v1/rerank", {"query": QUERY, "documents": [TEXT], "truncate": True})
    assert answer["results"][0]["relevance_score"] == expected


def test_the_server_keeps_the_length_of_vectors_that_are_compared_by_dot_product(family, tmp_path):
    folder = with_settings(family("bert"), tmp_path / "hf", {ABOUT: {"similarity_fn_name": "dot", "truncate_dim": 8}})
    with running(gemma3n.load(folder, dtype="float32")) as server:
        _, answer = server.post("/v1/embeddings", {"input": QUERY})
    assert relative_error(torch.tensor(answer["data"][0]["embedding"]), states(folder, QUERY).mean(0)[:8]) < 1e-4


def test_the_default_prompt_goes_before_parts_too(family, tmp_path):
    about = {"prompts": {"query": "ask: "}, "default_prompt_name": "query"}
    folder = with_settings(family("bert"), tmp_path / "hf", {ABOUT: about})
    found = gemma3n.load(folder, dtype="float32").embed({"type": "text", "text": QUERY})
    assert relative_error(found, states(folder, "ask: " + QUERY).mean(0)) < 1e-4


@ignore_caveats
def test_a_folder_that_is_replaced_keeps_nothing_of_the_old_recipe(family, tmp_path):
    for mode, row in (("cls", 0), ("lasttoken", -1)):
        source = with_settings(family("bert"), tmp_path / mode, {POOLING: {"pooling_mode": mode}})
        folder = gemma3n.convert_model(source, tmp_path / "out", force=True).path
        assert json.loads((folder / "1_Pooling/config.json").read_bytes())["pooling_mode"] == mode
        assert relative_error(gemma3n.load(folder, dtype="float32").embed(QUERY), states(source, QUERY)[row]) < 1e-4
    assert not (gemma3n.convert_model(family("granite"), folder, force=True).path / "modules.json").exists()
