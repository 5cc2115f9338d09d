"""Padded and packed rows against their solo runs, and the loss against transformers'."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checkpoints import W, random_ids, reference, relative_error

import gemma3n

TEXTS = [random_ids(length, length) for length in (3 * W, 1, W + 2)]
LONGEST = 3 * W + 2


def padded(side):
    ids, mask = torch.full((len(TEXTS), LONGEST), 7), torch.zeros(len(TEXTS), LONGEST, dtype=torch.long)
    for row, text in enumerate(TEXTS):
        scattered = torch.randperm(LONGEST, generator=torch.Generator().manual_seed(row))[: len(text)].sort().values
        places = {"left": slice(-len(text), None), "right": slice(len(text)), "within": scattered}[side]
        ids[row, places], mask[row, places] = torch.tensor(text), 1
    return ids, mask


def packed():
    ids, positions = (
        torch.cat(list(map(each, TEXTS)))[None] for each in (torch.tensor, lambda t: torch.arange(len(t)))
    )
    return ids, positions


@pytest.fixture(params=[512, 5], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr("gemma3n.model.dense_attend._QUERIES_AT_ONCE", request.param)


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama"])
@torch.no_grad()
def test_padded_and_packed_rows_equal_transformers_solo_runs(folders, name, blocks):
    model = gemma3n.load(folders[name], dtype=torch.float32).model
    solo = torch.cat([reference(name)(torch.tensor([text]), use_cache=False).logits[0] for text in TEXTS])
    for side in ("left", "right", "within"):
        ids, mask = padded(side)
        for options in ({}, {"positions": mask.cumsum(1) - 1}, {"embeddings": model.embed_tokens(ids)}):
            logits = model(ids, attention_mask=mask, **options)
            assert logits.isfinite().all() and relative_error(logits[mask.bool()], solo) < 1e-4
    ids, positions = packed()
    assert relative_error(model(ids, positions=positions)[0], solo) < 1e-4
    ids, positions, mask = (F.pad(x, (3, 2)) for x in (ids, positions, torch.ones_like(ids, dtype=torch.bool)))
    keep = torch.arange(3, 3 + len(solo), 4)
    assert relative_error(model(ids, positions=positions, attention_mask=mask, keep=keep)[0], solo[::4]) < 1e-4


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
def test_the_loss_and_its_gradients_equal_transformers(fresh, monkeypatch, layout, blocks):
    monkeypatch.setattr("gemma3n.model.loss._LOGITS_AT_ONCE", 496 * 7)
    theirs, model, (ids, mask) = copy.deepcopy(reference("gemma3n")).requires_grad_(), fresh().model, padded("right")
    labels = ids.masked_fill((mask == 0) | (ids % 3 == 0), -100)
    expected = theirs(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
    expected.backward()

    ids, extra = packed() if layout == "packed" else padded(layout)
    options = {"positions" if layout == "packed" else "attention_mask": extra}
    loss = model.loss(ids, ids.masked_fill(ids % 3 == 0, -100), **options)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        assert relative_error(weight.grad, theirs.model.get_parameter(name).grad) < 2e-4, name


def test_a_backward_pass_keeps_neither_all_logits_nor_all_pairs_of_tokens(exact, monkeypatch):
    monkeypatch.setattr("gemma3n.model.loss._LOGITS_AT_ONCE", 496 * 16)
    monkeypatch.setattr("gemma3n.model.dense_attend._QUERIES_AT_ONCE", 16)

    def kept_bytes(tokens):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            exact.model.loss(torch.tensor([random_ids(tokens)]))
        assert not any(tensor.shape[-1:] == (496,) for tensor in saved)
        return sum(
            {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}.values()
        )

    one, two, three = map(kept_bytes, (32, 64, 96))
    assert three - two == two - one > 0


def test_a_batch_with_nothing_to_score_has_a_loss_of_zero(fresh):
    model, ids = fresh().model, torch.tensor([[5, 6, 7]])
    for loss in (model.loss(ids, torch.full_like(ids, -100)), model.loss(ids[:, :1])):
        loss.backward()
        assert loss == 0 and not model.norm.weight.grad.any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_mask", torch.ones(3)),
        ("attention_mask", torch.ones(1, 1, 3, 3)),
        ("attention_mask", [[1, 1, 1]]),
        ("attention_mask", torch.tensor([[0, 0, -1e9]])),
        ("labels", torch.tensor([[5, 6]])),
        ("labels", torch.ones(1, 3)),
        ("labels", torch.tensor([[5, -1, 6]])),
        ("labels", torch.tensor([[5, 496, 6]])),
        ("positions", torch.tensor([0, -1, 2])),
    ],
)
def test_a_bad_argument_is_named(exact, name, value):
    with pytest.raises(gemma3n.InvalidArgument, match=f"^{name} must"):
        exact.model.loss(torch.tensor([[5, 6, 7]]), **{name: value})
