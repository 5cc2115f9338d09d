"""Calls of the model that could go wrong without a word."""

import copy

import pytest
import torch
from adapters import run_cli
from checkpoints import W, gguf_contents, random_ids, reference, reference_logits, relative_error, write_gguf

import gemma3n

IDS = torch.tensor([random_ids(4)] * 2)


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama"])
@torch.no_grad()
def test_packed_documents_equal_their_solo_runs(folders, name):
    model = gemma3n.load(folders[name], dtype=torch.float32).model
    rows = [[random_ids(n, n) for n in lengths] for lengths in [(3, 2 * W, 2), (2 * W, 1, 4)]]
    ids = torch.tensor([[token for document in row for token in document] for row in rows])
    positions = torch.tensor([[p for document in row for p in range(len(document))] for row in rows])
    expected = torch.stack([torch.cat([reference_logits(name, document) for document in row]) for row in rows])
    assert relative_error(model(ids, positions=positions), expected) < 1e-4
    keep = torch.tensor([1, 3, 2 * W + 4])
    assert relative_error(model(ids[:1], positions=positions[0], keep=keep), expected[:1, keep]) < 1e-4


def test_a_repeated_position_sees_no_later_token(exact):
    ids, positions = random_ids(5), torch.tensor([0, 1, 2, 2, 2])  # as a mask's running sum gives for padding
    logits = exact.model(torch.tensor([ids]), positions=positions)[0, :3]
    assert relative_error(logits, reference_logits("gemma3n", ids[:3])) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": None}, "ids must be"),
        ({"ids": [[1, 2]]}, "not list"),
        ({"ids": IDS.float()}, "not torch.float32"),
        ({"ids": IDS[:, :0]}, "empty"),
        ({"ids": IDS[:0]}, "empty"),
        ({"embeddings": [1.0]}, "not list"),
        ({"embeddings": torch.ones(2, 4, 64).long()}, "float tensor"),
        ({"embeddings": torch.ones(2, 3, 64)}, r"ids are \[2, 4\] but embeddings are \[2, 3, 64\]"),
        ({"embeddings": torch.full((2, 4, 64), torch.nan)}, "NaN"),
        ({"positions": [0, 1, 2, 3]}, "positions must be a tensor"),
        ({"positions": torch.arange(5)}, r"\[4\] or \[2, 4\]"),
        ({"positions": torch.tensor([3])}, r"\[4\] or \[2, 4\]"),
        ({"positions": torch.ones(2, 4).bool()}, "not torch.bool"),
        ({"positions": torch.arange(-1, 3)}, "unlike -1"),
        ({"positions": torch.full([4], torch.nan)}, "unlike nan"),
        ({"keep": [1]}, "keep must be"),
        ({"keep": torch.ones(4).bool()}, "keep must be"),
        ({"keep": torch.tensor([4])}, "from 0 to 3"),
        ({"keep": torch.tensor([-1])}, "from 0 to 3"),
        ({"keep": torch.tensor([3, 2, 1, 0])}, "ascending"),
        ({"keep": torch.tensor([1, 1])}, "ascending"),
        ({"attend": 3}, "attend must be a function"),
        ({"table_rows": IDS}, "only with attend"),
        ({"labels": IDS}, "no argument 'labels'"),
    ],
)
def test_a_bad_argument_is_named(exact, arguments, cause):
    with pytest.raises(gemma3n.InvalidArgument, match=cause):
        exact.model(**{"ids": IDS} | arguments)


@torch.no_grad()
def test_unusual_arguments_that_are_sound(exact):
    model, expected = exact.model, reference_logits("gemma3n", IDS[0].tolist())
    for arguments in [
        {"positions": torch.arange(4.0)},
        {"positions": torch.arange(4.0).double()},
        {"positions": torch.arange(4).int()[None], "keep": torch.arange(4).int()},
        {"embeddings": model.embed_tokens(IDS).double()},
    ]:
        assert relative_error(model(IDS.int(), **arguments)[1], expected) < 1e-4
    assert model(IDS, keep=torch.arange(0)).shape == (2, 0, expected.shape[1])
    with pytest.raises(gemma3n.InvalidArgument, match="2 arguments by position"):
        model(IDS, torch.ones_like(IDS))


def flip_token_2(x):
    x[..., 2, :] *= -1


@pytest.mark.parametrize("path", ["layers.1", "layers.1.mlp"])
@torch.no_grad()
def test_an_edit_reaches_every_sequence(fresh, path):
    lm, theirs, rows = fresh(), copy.deepcopy(reference("gemma3n")), [random_ids(5, seed) for seed in range(3)]
    theirs.model.get_submodule(path).register_forward_hook(lambda _, __, out: flip_token_2(out))
    expected = theirs(torch.tensor(rows), use_cache=False).logits
    interleaved = gemma3n.Batch(torch.tensor(rows).T.flatten(), [0, 1, 2] * 5)
    with lm.edit({path: flip_token_2}):
        assert relative_error(lm.model(torch.tensor(rows)), expected) < 1e-4
        assert (
            relative_error(lm.context().decode(interleaved, logits="all"), expected.movedim(0, 1).flatten(0, 1)) < 1e-4
        )
        generated = lm.generate(rows, max_tokens=1, temperature=0)
    assert [each.tokens[0] for each in generated] == expected[:, -1, :480].argmax(-1).tolist()
    assert relative_error(lm.model(torch.tensor(rows)), expected) > 0.01


@pytest.mark.parametrize("whole", [False, True])
def test_a_shift_uses_the_present_frequencies(fresh, whole):
    lm, ids = fresh(), random_ids(W)
    context, slower = lm.context(), {kind: each / 4 for kind, each in lm.model.frequencies.items()}
    if whole:
        lm.model.frequencies = slower
    else:
        lm.model.frequencies.update(slower)
    context.decode(ids[:-1])
    context.cache.seq_add(0, -1, -1, 37)
    assert relative_error(context.decode(ids[-1:]), lm.model(torch.tensor([ids]))[0, -1:]) < 1e-4


def test_frequencies_edited_in_place_drop_the_prefixes(fresh):
    lm, ids = fresh(), random_ids(30)
    lm.generate(ids, max_tokens=1)
    lm.model.frequencies["full"].div_(4)
    assert lm.generate(ids, max_tokens=1).reused_tokens == 0


@pytest.mark.parametrize(
    "command",
    [
        "generate hi -n 2 -m nan.gguf",
        "embed hi -m nan.gguf",
        "perplexity -f text -c 16 -m nan.gguf",
        "imatrix -f text -c 16 -o out.gguf -m nan.gguf",
        "bench --prompt-tokens 4 --new-tokens 2 -m nan.gguf",
        "compare sound.gguf nan.gguf -f text -c 16",
        "batch lines out.jsonl -m nan.gguf",
    ],
)
def test_every_command_fails_on_nan(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    metadata, tensors = gguf_contents("gemma3n")
    write_gguf(tmp_path / "sound.gguf", metadata, tensors)
    write_gguf(
        tmp_path / "nan.gguf", metadata, tensors | {"output_norm.weight": tensors["output_norm.weight"] * torch.nan}
    )
    (tmp_path / "text").write_text("the rain in spain")
    (tmp_path / "lines").write_text('{"prompt": "the"}')
    out, err = run_cli(capsys, *command.split(), status=1)
    assert "produced NaN" in err and "nan" not in out.lower() and not (tmp_path / "out.gguf").exists()
    assert ("model B" in err) == command.startswith("compare")
