"""Control vectors, against hooks on transformers and against gguf."""

import copy
import json

import pytest
import torch
from adapters import IDS, logits_of, run_cli, write_vector
from checkpoints import random_ids, reference, relative_error
from conversions import WIDE_LLAMA, gguf_metadata, gguf_values, save_model

import gemma3n
from gemma3n.engine.saving.fingerprint import fingerprint
from gemma3n.kernels.cpu import extension
from gemma3n.lab import ControlVector

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def directions(layers, width=64):
    return {layer: torch.randn(width, generator=torch.Generator().manual_seed(layer)) for layer in layers}


@pytest.mark.parametrize(("name", "held", "used"), [("gemma3n", 5, [2, 3]), ("gemma3", 6, [6]), ("llama", 1, None)])
def test_a_direction_is_added_to_its_layers_output(folders, tmp_path, name, held, used):
    lm, theirs = gemma3n.load(folders[name], dtype=torch.float32), copy.deepcopy(reference(name))
    vector = directions(range(1, held + 1))
    for layer in used or vector:
        theirs.model.layers[layer].register_forward_hook(lambda _, __, out, d=vector[layer]: out - 0.7 * d)
    assert relative_error(logits_of(lm), logits_of(theirs)) > 0.05
    lm.load_control_vector(write_vector(tmp_path / "v.gguf", vector), strength=-0.7, layers=used)
    context = lm.context()
    for logits in (logits_of(lm), torch.cat([context.decode([token]) for token in IDS])):
        assert relative_error(logits, logits_of(theirs)) < 1e-4


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_deriving_takes_the_difference_of_means_and_saves_for_llama_cpp(exact, tmp_path, pooling):
    @torch.no_grad()
    def pooled(ids):
        states = reference("gemma3n")(torch.tensor([ids]), output_hidden_states=True).hidden_states[3].mean(0)[0]
        return states[-1] if pooling == "last" else states[1:].mean(0)

    prompts = [random_ids(5 + seed, seed) for seed in range(3)]
    vector = exact.derive_control_vector(prompts[:2], prompts[2], pooling=pooling)
    stored = gguf_values(vector.save(tmp_path / "v.gguf"))
    expected = (pooled(prompts[0]) + pooled(prompts[1])) / 2 - pooled(prompts[2])
    assert list(stored) == [f"direction.{layer}" for layer in range(1, 6)]
    assert relative_error(torch.from_numpy(stored["direction.2"]), expected) < 1e-4
    assert gguf_metadata(tmp_path / "v.gguf")["general.architecture"][0] == "controlvector"


def test_a_derived_vector_steers_a_trained_model(demo):
    lines = ["what news, my lord, from the field", "i pray you, sir, come hither", "the king is dead and gone"]
    vector = demo.derive_control_vector([line.upper() for line in lines], lines, pooling="mean")

    def capitals():
        text = "".join(out.text for out in demo.generate("And so", n=4, seed=0, max_tokens=24, ignore_eos=True))
        return sum(map(str.isupper, text)) / len(text)

    plain = capitals()
    demo.set_control_vector(vector, 1.5, layers=[2, 3])
    assert capitals() > 2 * plain


def test_cached_prefixes_belong_to_a_vector(fresh, tmp_path, replays):
    lm = fresh()
    plain, before = fingerprint(lm.model), lm.generate(IDS, **GREEDY)
    vector = ControlVector(directions([1, 2]))
    lm.set_control_vector(vector)
    replays.clear()
    assert [lm.generate(IDS, **GREEDY).reused_tokens for _ in range(2)] == [0, len(IDS) - 1]
    assert replays or extension.active == "reference"
    lm.save_cache(tmp_path / "cache")
    with pytest.raises(gemma3n.InvalidArgument, match="no place for a control vector"):
        lm.save(tmp_path / "m.gguf")
    for change in [(vector, 2), (vector, 1, [1]), (None,)]:
        lm.set_control_vector(*change)
        assert (latest := lm.generate(IDS, **GREEDY)).reused_tokens == 0
        with pytest.raises(gemma3n.BadSavedState):
            lm.load_cache(tmp_path / "cache")
    assert fingerprint(lm.model) == plain and latest.logprobs == before.logprobs


def test_vectors_that_differ_in_one_value_have_other_fingerprints(tmp_path):
    lm, seen = gemma3n.load(save_model(WIDE_LLAMA | {"hidden_size": 512, "num_hidden_layers": 2}, tmp_path)), set()
    for index in (100, 101):
        lm.set_control_vector(ControlVector({1: torch.eye(512)[index]}))
        seen.add(fingerprint(lm.model))
    assert len(seen) == 2


def test_the_command_line_sums_vectors(demo, tmp_path, capsys):
    first, second = directions([1, 2, 3], 128), directions([3, 4], 128)
    flags = ["--control-vector", f"{write_vector(tmp_path / '1.gguf', first)}:-2", "--control-vector-layers", "2-3"]
    flags += ["--control-vector", write_vector(tmp_path / "2.gguf", second)]
    command = ["generate", "-m", "demo", "--raw", "--json", "--temperature", "0", "-n", "6", "--ignore-eos", "ROMEO:"]
    plain, steered = (json.loads(run_cli(capsys, *command, *more).out)["logprobs"] for more in ([], flags))
    demo.set_control_vector(ControlVector({2: -2 * first[2], 3: second[3] - 2 * first[3]}))
    assert steered == demo.generate("ROMEO:", **GREEDY).logprobs != plain
    assert "needs --control-vector" in run_cli(capsys, *command, "--control-vector-layers", "2", status=1).err


def test_mistakes_are_named_and_change_nothing(fresh, tmp_path):
    lm, vector = fresh(), ControlVector(directions([1, 2]))
    lm.set_control_vector(vector)
    before = logits_of(lm)
    (tmp_path / "empty.gguf").touch()
    mistakes = [
        (lambda: lm.set_control_vector(ControlVector(directions([1], 32))), "another model's"),
        (lambda: lm.set_control_vector(ControlVector(directions([1, 6]))), "another model's"),
        (lambda: lm.set_control_vector(ControlVector({1: torch.full([64], torch.nan)})), "NaN"),
        (lambda: lm.set_control_vector(vector, layers=range(4, 7)), "from 0 to 5, not 6"),
        (lambda: lm.set_control_vector(vector, layers=[4]), "no direction in the layers"),
        (lambda: lm.set_control_vector(vector, "2"), "strength must be"),
        (lambda: lm.load_control_vector(write_vector(tmp_path / "0.gguf", directions([0]))), "N from 1"),
        (lambda: lm.load_control_vector(tmp_path / "empty.gguf"), "is empty"),
        (lambda: lm.load_control_vector(tmp_path), "not a control vector"),
        (lambda: lm.derive_control_vector([], "a"), "at least one positive"),
        (lambda: lm.derive_control_vector("a", "b", pooling="cls"), "pooling must be"),
        (lambda: gemma3n.load(vector.save(tmp_path / "v.gguf")), "is a control vector"),
        (lambda: vector.save(tmp_path / "v.gguf"), "pass --force"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(gemma3n.Error, match=message):
            mistake()
    assert torch.equal(logits_of(lm), before)
