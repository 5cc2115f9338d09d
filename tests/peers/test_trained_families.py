"""Trained embedders, a reranker, a mixture of experts and a T5 against transformers. Run with: pytest -m download"""

import subprocess

import pytest
import torch
import transformers
from checkpoints import relative_error
from multimodal import audio, image, picture, sound
from places import ROOT
from trained import PROSE, TEXTS, their_converter

import gemma3n

pytestmark = pytest.mark.download
EMBEDDING_GEMMA, GRANITE = "google/embeddinggemma-2", "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN = "google/flan-t5-small"
SHORT = ["How many people live in Berlin?", PROSE[:700], TEXTS[2], TEXTS[3]]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def mean_vector(model, inputs):
    return torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(1))[0]


def oracle(name, auto=transformers.AutoModel):
    return auto.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)


def test_embedding_gemma_on_texts_longer_than_its_window():
    (model, tokenizer), texts = oracle(EMBEDDING_GEMMA), [*SHORT, PROSE[:6000]]
    expected = torch.stack(
        [mean_vector(model, tokenizer(f"title: none | text: {x}", return_tensors="pt")) for x in texts]
    )
    for dtype in ("float32", None):
        error = (gemma3n.load(EMBEDDING_GEMMA, dtype=dtype).embed(texts, task="document") - expected).abs().max()
        print(dtype, error)
        assert error < 1e-3


def test_embedding_gemma_on_an_image_and_a_sound():
    pytest.importorskip("torchvision")
    model, processor = oracle(EMBEDDING_GEMMA)[0], transformers.AutoProcessor.from_pretrained(EMBEDDING_GEMMA)
    given = [{"text": "<|image|>", "images": [[picture()]]}, {"text": "<|audio|>", "audio": [sound(3)]}]
    expected = torch.stack([mean_vector(model, processor(**each, return_tensors="pt")) for each in given])
    for dtype in ("float32", None):
        found = gemma3n.load(EMBEDDING_GEMMA, dtype=dtype).embed([image(picture()), audio((sound(3), 16_000))])
        print(dtype, (found - expected).abs().amax(1))
        assert (found - expected).abs().max() < 1e-3


def test_granite_gives_transformers_greedy_text():
    model, tokenizer = oracle(GRANITE, transformers.AutoModelForCausalLM)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue in 2025?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = model.generate(ids, do_sample=False, max_new_tokens=32)[0, ids.shape[1] :]
    del model
    for dtype in ("float32", None):
        reply = gemma3n.load(GRANITE, dtype=dtype).chat(chat, temperature=0, max_tokens=32)
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True) and len(reply.tokens) > 10


def test_minilm_gives_transformers_vectors():
    model, tokenizer = oracle(MINILM)
    inputs = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in [*SHORT, PROSE])
    expected = torch.stack([mean_vector(model, each) for each in inputs])
    for dtype, tolerance in (("float32", 1e-5), (None, 1e-3)):
        assert (
            gemma3n.load(MINILM, dtype=dtype).embed([*SHORT, PROSE], truncate=True) - expected
        ).abs().max() < tolerance


def test_the_reranker_gives_transformers_scores():
    model, tokenizer = oracle(RERANKER, transformers.AutoModelForSequenceClassification)
    documents = ["Berlin had a population of 3,520,031 in an area of 891.82 square kilometers.", *SHORT]
    expected = model(**tokenizer([SHORT[0]] * 5, documents, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    for dtype, tolerance in (("float32", 1e-4), (None, 2e-2)):
        assert gemma3n.load(RERANKER, dtype=dtype).rerank(SHORT[0], documents) == pytest.approx(expected, abs=tolerance)


def test_flan_gives_transformers_greedy_text():
    model, tokenizer = oracle(FLAN, transformers.AutoModelForSeq2SeqLM)
    prompts = [
        "Translate to German: The house is wonderful, and so is its garden.",
        f"Summarize: {PROSE[:1500]}",
        SHORT[0],
    ]
    written = model.generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"), do_sample=False, max_new_tokens=40
    )
    for dtype in ("float32", None):
        replies = (lm := gemma3n.load(FLAN, dtype=dtype)).generate(prompts, temperature=0, max_tokens=40)
        assert [reply.text for reply in replies] == tokenizer.batch_decode(written, skip_special_tokens=True)
    assert lm.tokenizer.encode(PROSE) == tokenizer(PROSE).input_ids


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", [MINILM, FLAN, EMBEDDING_GEMMA])
def test_the_files_of_both_converters_give_the_same_results(name, tmp_path):
    from huggingface_hub import snapshot_download

    lm = gemma3n.load(name, dtype="float32")
    folder = snapshot_download(name, allow_patterns=["*.json", "*.model", "*.txt", "model.safetensors"])
    for path in (
        their_converter(folder, tmp_path / "theirs.gguf", "f32"),
        lm.save(tmp_path / "ours.gguf", media=False).path,
    ):
        other = gemma3n.load(path, dtype="float32")
        assert list(map(other.tokenizer.encode, TEXTS)) == list(map(lm.tokenizer.encode, TEXTS))
        if name == FLAN:
            assert other.score(SHORT[0], "Many") == pytest.approx(lm.score(SHORT[0], "Many"), abs=1e-4)
        else:
            assert relative_error(other.embed(SHORT, task="query"), lm.embed(SHORT, task="query")) < 1e-4


def test_the_recipe_answers_from_a_folder_of_texts(tmp_path, monkeypatch, capsys):
    section = (
        (ROOT / "docs/guides/recipes.md").read_text(encoding="utf-8").partition("## Answer from a folder of texts")[2]
    )
    shell, python = section.split("```")[1].removeprefix("sh"), section.split("```")[3].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="nothing to answer from"):
        exec(python, {})
    subprocess.run(["sh", "-c", shell], check=True)
    exec(python, {})
    assert "9:45" in capsys.readouterr().out
    (tmp_path / "notes/python.txt").write_text(PROSE.replace(". ", ".\n\n"), encoding="utf-8")
    exec(python, found := {})
    assert found["best"][0].startswith("The ferry") and "9:45" in capsys.readouterr().out
