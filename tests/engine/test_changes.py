"""However a model is built or changed, it generates as its dense forward does."""

import dataclasses
import os
import shutil
import subprocess
import sys
import types
from copy import deepcopy
from itertools import islice

import numpy as np
import pytest
import torch
from checkpoints import gguf_contents, random_ids, write_gguf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import gemma3n
from gemma3n.kernels.memory import MappedFile, digests, for_one_read, pages, values_digest
from gemma3n.model import AltUp, Block, Gemma3, Gemma3Config, Gemma3n, Gemma3nConfig, Laurel, Llama, LlamaConfig

IDS = random_ids(12)
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def dense_logprobs(model, prompt, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_generates_as_dense(lm, prompt=IDS):
    out = lm.generate(prompt, **GREEDY)
    assert out.logprobs == pytest.approx(dense_logprobs(lm.model, prompt, out.tokens), abs=2e-4)
    return out


@st.composite
def models(draw):
    model_class, config_class = draw(
        st.sampled_from([(Llama, LlamaConfig), (Gemma3, Gemma3Config), (Gemma3n, Gemma3nConfig)])
    )
    owning = draw(st.lists(st.booleans(), min_size=1, max_size=3))
    sharing = draw(st.lists(st.sampled_from(owning), max_size=2))
    layers = len(owning) + len(sharing)
    fields = {
        "vocab_size": 512,
        "hidden_size": 16,
        "ffn_widths": (24,) * layers,
        "heads": 4,
        "kv_heads": draw(st.sampled_from([1, 2, 4])),
        "head_dim": draw(st.sampled_from([4, 8])),
        "context_length": 64,
        "sliding": (*owning, *sharing),
        "window": draw(st.integers(1, 14)),
        "shared_kv_layers": len(sharing),
        "attention_scale": draw(st.sampled_from([1.0, 0.3])),
        "logit_cap": draw(st.sampled_from([None, 2.0])),
        "tied_head": draw(st.booleans()),
        "sparsity_quantiles": tuple(draw(st.sampled_from([None, 0.5, 1.2])) for _ in range(layers)),
    }
    if model_class is Gemma3n:
        streams = draw(st.integers(1, 3))
        fields |= {"streams": streams, "active_stream": draw(st.integers(0, streams - 1))}
        fields |= {"laurel_rank": 4, "per_layer_size": 4, "per_layer_vocab_size": 512}
    torch.manual_seed(0)
    model = model_class(config_class(**fields)).eval()
    # Layers are repeated and reordered, among those that own their keys and among those that do not.
    built = list(model.layers)
    for place in range(layers):
        alike = built[: len(owning)] if place < len(owning) else built[len(owning) :]
        model.layers[place] = alike[draw(st.integers(0, len(alike) - 1))]
    kinds = [layer.self_attn.kind for layer in model.layers]
    assume(set(kinds) == set(kinds[: len(owning)]))  # each sharing layer has keys to read
    return model


@settings(max_examples=40)
@given(models())
def test_any_model_that_can_be_built_generates_as_its_dense_forward(exact, model):
    lm = gemma3n.from_model(model, exact.tokenizer)
    assert_generates_as_dense(lm)
    assert assert_generates_as_dense(lm).reused_tokens == len(IDS) - 1


@pytest.mark.parametrize("name", ["t5", "rwkv", "deepseek"])
def test_the_other_families_take_a_repeated_layer_too(member, name):
    lm = member(name)
    lm.model.layers[-1] = lm.model.layers[-2]
    assert_generates_as_dense(lm, lm.runtime.reader.plain([20, 21, 22, 23]).ids)


def test_an_attention_that_does_not_fit_its_layer_is_refused(fresh):
    for place, source, problem in [(0, -1, "has k_proj"), (-1, 0, "reads the keys and values of")]:
        lm = fresh()
        lm.model.layers[place].self_attn = lm.model.layers[source].self_attn
        for run in (lambda: lm.generate(IDS), lambda: lm.model(torch.tensor([IDS]))):  # noqa: B023
            with pytest.raises(gemma3n.InvalidArgument, match=problem):
                run()


def test_a_layer_that_is_looped_in_its_place_is_refused_and_a_skipped_one_runs(folders):
    lm = gemma3n.load(folders["llama"], dtype=torch.float32)
    first, once = lm.model.layers[0], lm.model.layers[0].forward
    first.forward = lambda x, tokens: once(once(x, tokens), tokens)
    with pytest.raises(gemma3n.InvalidArgument, match="layer 0 ran on two inputs"):
        lm.generate(IDS)
    first.forward = lambda x, tokens: (once(x, tokens) + once(x, tokens)) / 2
    lm.model.layers[-1].forward = lambda x, tokens: x
    assert_generates_as_dense(lm)


@pytest.mark.parametrize(
    "change",
    [
        {"logit_cap": 2.0},
        {"window": 3},
        {"rope_base_sliding": 50.0},
        {"norm_eps": 0.1},
        {"attention_scale": 0.3},
        {"active_stream": 2},
    ],
    ids=str,
)
def test_a_new_config_gives_the_model_that_is_built_from_it(fresh, change):
    lm = fresh()
    before = lm.generate(IDS, **GREEDY)
    built = Gemma3n(dataclasses.replace(lm.model.config, **change)).eval()
    built.load_state_dict(lm.model.state_dict())
    lm.model.config = built.config
    after = lm.generate(IDS, **GREEDY)
    assert before.logprobs != after.logprobs == pytest.approx(dense_logprobs(built, IDS, after.tokens), abs=2e-4)


def test_a_config_must_fit_the_weights_and_the_cache(folders):
    lm = gemma3n.load(folders["llama"], dtype=torch.float32)
    config, context = lm.model.config, lm.context()
    shorter = dataclasses.replace(config, ffn_widths=config.ffn_widths[:-1], sliding=config.sliding[:-1])
    for unfit in (
        shorter,
        dataclasses.replace(config, hidden_size=8),
        dataclasses.replace(config, tied_head=not config.tied_head),
    ):
        with pytest.raises(gemma3n.InvalidArgument, match="under the new config"):
            lm.model.config = unfit
    assert lm.model.config is config
    del lm.model.layers[0]
    lm.model.config = shorter
    assert_generates_as_dense(lm)
    with pytest.raises(gemma3n.InvalidArgument, match="new context"):
        context.decode(IDS)


class Scale(Block):
    shared = [1.0]  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self._hidden = 1.0
        self.listed = [1.0]
        self.nested = {"a": ([1.0],)}
        self.settings = types.SimpleNamespace(factor=1.0)
        self.array = np.ones(1)
        self.tensors = [torch.ones(64)]

    def forward(self, x):
        factor = self._hidden * self.listed[-1] * self.nested["a"][0][0] * self.settings.factor * self.shared[0]
        return x * (factor * float(self.array[0])) * self.tensors[0]


def up_proj(layer):
    return layer.mlp.up_proj.weight


def swap_rows(layer, _):
    up_proj(layer).data[[40, 41]] = up_proj(layer).data[[41, 40]]


def under_inference_mode(layer, _):
    with torch.inference_mode():
        up_proj(layer).data[40:50] = 3


QUIET_CHANGES = {
    "a few values": lambda layer, _: up_proj(layer).data[40:44, 9].fill_(9),
    "numpy": lambda layer, _: up_proj(layer).detach().numpy()[40:44, 9].fill(9),
    "swapped rows": swap_rows,
    "inference mode": under_inference_mode,
    "__dict__": lambda layer, _: vars(layer.input_layernorm).update(eps=1.0),
    "underscore": lambda _, block: setattr(block, "_hidden", 2.0),
    "list": lambda _, block: block.listed.append(2.0),
    "nested": lambda _, block: block.nested["a"][0].__setitem__(0, 2.0),
    "object": lambda _, block: setattr(block.settings, "factor", 2.0),
    "array": lambda _, block: block.array.fill(2),
    "tensor in a list": lambda _, block: block.tensors[0].data[5:9].fill_(9),
    "list of the class": lambda _, block: block.shared.__setitem__(0, 2.0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_mapped", [True, False])
@pytest.mark.parametrize("change", QUIET_CHANGES)
def test_a_change_that_torch_does_not_count_leaves_no_stale_prefix_or_recording(fresh, monkeypatch, change, is_mapped):
    monkeypatch.setattr(Scale, "shared", [1.0])
    lm = fresh() if is_mapped else deepcopy(fresh())
    layer, block = lm.model.layers[2], Scale()
    layer.laurel = nn.Sequential(layer.laurel, block)
    before = lm.generate(IDS, **GREEDY)
    assert lm.generate(IDS, **GREEDY).reused_tokens
    QUIET_CHANGES[change](layer, block)
    assert assert_generates_as_dense(lm).logprobs != before.logprobs


def test_an_edit_that_is_undone_after_a_stream_leaves_no_stale_prefix(fresh):
    lm = deepcopy(fresh())
    weight = up_proj(lm.model.layers[2]).data
    original = weight.clone()
    stream = lm.stream(IDS, **GREEDY)
    pieces = list(islice(stream, 2))
    weight[40:60] = 2
    tokens = [piece.token for piece in [*pieces, *stream][:-1]]
    weight.copy_(original)
    assert_generates_as_dense(lm, IDS + tokens)


@pytest.mark.parametrize("held", [{1}, [nn.Tanh()]], ids=["set", "module"])
def test_an_attribute_that_cannot_be_watched_turns_reuse_off(fresh, held):
    lm = fresh()
    lm.model.layers[0].laurel = nn.Sequential(lm.model.layers[0].laurel, block := Scale())
    block.held = held
    with pytest.warns(RuntimeWarning, match="held.* holds a"):
        assert [lm.generate(IDS, **GREEDY).reused_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("base", [AltUp, Laurel])
def test_the_advice_for_a_subclass_can_be_followed(fresh, base):
    def generate_with(*bases):
        lm = fresh()
        setattr(lm.model.layers[0], base.__name__.lower(), type("Mine", bases, {"__module__": "mine"})(lm.model.config))
        return [lm.generate(IDS, **GREEDY).reused_tokens for _ in range(2)][1]

    with pytest.warns(RuntimeWarning, match=rf"class Mine\({base.__name__}, Block\)"):
        assert not generate_with(base)
    assert generate_with(base, Block)


@pytest.mark.parametrize("how", ["mapped", "sliced", "copied"])
def test_one_byte_of_a_sparse_layer_takes_effect_at_the_next_step(tmp_path, how):
    path = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q8_0")
    lm = gemma3n.load(path, ffn_widths=64 if how == "sliced" else None)
    lm = deepcopy(lm) if how == "copied" else lm
    lm.model.layers[0].mlp.sparsity.quantile = 0.0  # so that every token has units that fire
    down_proj, context = lm.model.layers[0].mlp.down_proj, lm.context()
    assert down_proj.packing and down_proj.by_columns is not None
    before = [context.decode([token]) for token in IDS][-1]
    context.cache.seq_rm(0, len(IDS) - 1)
    context.save(tmp_path / "cache")
    reference = deepcopy(lm)
    cold = reference.context()
    cold.load(tmp_path / "cache")
    for model in (lm.model, reference.model):
        scales = model.layers[0].mlp.down_proj.weight.data[37, 1::34]  # their high bytes
        scales += 12
    after = context.decode(IDS[-1:])
    assert torch.equal(after, cold.decode(IDS[-1:])) and not torch.equal(after, before)


@pytest.mark.parametrize("system_tells", [True, False])
def test_a_digest_reads_only_the_edited_pages_of_a_file(tmp_path, monkeypatch, system_tells):
    (tmp_path / "file").write_bytes(bytes(10 * pages.PAGE_SIZE + 8))
    values = MappedFile(tmp_path / "file").values(4, 10 * pages.PAGE_SIZE, torch.float32)
    read, hash_memory = [], digests._hash_memory
    monkeypatch.setattr(digests, "_hash_memory", lambda span: read.append(len(span)) or hash_memory(span))
    if not system_tells:
        monkeypatch.setattr(pages, "_answers_rightly", lambda: False)
    seen = {values_digest([values])}
    assert sum(read) == (0 if pages._answers_rightly() else values.nbytes)
    for place in (0, 5000, -1, 5000):
        values.numpy()[place] += 1
        seen.add(values_digest([values]))
    assert len(seen) == 5


def test_the_checksum_for_a_gpu_sees_signs_and_places():
    values = torch.randn(3, 700).half()[:, 1:]
    swapped, negated = values.clone(), values.clone()
    swapped[0, [2, 4]] = values[0, [4, 2]]
    negated[1, [2, 4]] *= -1
    sums = [tuple(digests.row_sums(each).tolist()) for each in (values, values.clone(), swapped, negated, -values)]
    assert sums[0] == sums[1] and len(set(sums)) == 4


def zero_last(x):
    x[-1] = 0


@pytest.mark.parametrize("path", ["layers.0.mlp", "layers.5.mlp"])
@pytest.mark.parametrize("how", ["edit", "hook"])
def test_a_score_under_an_edit_is_that_of_the_generation(fresh, path, how):
    lm = fresh()
    plain = lm.generate(IDS, **GREEDY)
    module = lm.model.get_submodule(path)
    with lm.edit({path: zero_last}) if how == "edit" else module.register_forward_hook(lambda *a: zero_last(a[2][0])):
        out = lm.generate(IDS, **GREEDY)
        assert out.logprobs[0] == pytest.approx(dense_logprobs_of_last(lm, IDS)[out.tokens[0]], abs=1e-4)
        assert lm.score(IDS, out.tokens, per_token=True) == pytest.approx(out.logprobs, abs=1e-4)
        assert lm.generate(IDS, draft=fresh(), **GREEDY).logprobs == out.logprobs
    assert out.logprobs != plain.logprobs


def dense_logprobs_of_last(lm, prompt):
    return lm.trace(prompt, "norm").logits[-1].log_softmax(-1).tolist()


@pytest.mark.parametrize("path", ["layers.0.mlp", "layers.5.mlp"])
def test_an_edit_finds_a_prompts_tokens_where_a_trace_has_them(path):
    lm, prompt = gemma3n.load("demo", dtype=torch.float32), random_ids(300)

    def edit(x):
        x[[0, -2]] *= 5

    with lm.edit({path: edit}):
        expected = dense_logprobs_of_last(lm, prompt)
        out = lm.generate(prompt, max_tokens=1, ignore_eos=True)
        decoded = lm.context().decode(prompt)[0].log_softmax(-1)
    assert out.logprobs[0] == pytest.approx(expected[out.tokens[0]], abs=1e-4)
    assert decoded.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def copied(tmp_path):
    return write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q8_0")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be cut")
@pytest.mark.parametrize("size", [None, 4096])
def test_a_file_that_is_overwritten_under_a_model_is_reported_by_every_use(copied, exact, tmp_path, size):
    lm = gemma3n.load(copied)
    context, stream = lm.context(), lm.stream(IDS, **GREEDY)
    next(stream)
    copied.write_bytes(copied.read_bytes()[::-1][:size])
    uses = [
        lambda: next(stream),
        lambda: lm.generate(IDS),
        lambda: context.decode(IDS),
        lambda: lm.trace(IDS),
        lambda: lm.model(torch.tensor([IDS])),
        lambda: lm.model.lm_head.dequantize(),
        lambda: lm.save_cache(tmp_path / "cache"),
        lambda: lm.save(tmp_path / "out.gguf"),
        lambda: lm.to_transformers(),
    ]
    for use in uses:
        with pytest.raises(gemma3n.FileAccessError, match=r"m\.gguf was written to"):
            use()
    assert_generates_as_dense(exact)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be cut")
def test_a_file_that_is_cut_in_the_middle_of_a_step_does_not_end_the_process(copied):
    lm = gemma3n.load(copied)
    lm.model.layers[1].register_forward_hook(lambda *_: os.truncate(copied, 0))
    with pytest.raises(gemma3n.FileAccessError, match=r"m\.gguf"):
        lm.generate(IDS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGBUS")
def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    program = """import gemma3n, mmap, sys
lm, file = gemma3n.load("demo"), open(sys.argv[1], "w+b")
file.truncate(8192)
memory = mmap.mmap(file.fileno(), 0)
file.truncate(0)
memory[5000]"""
    assert subprocess.run([sys.executable, "-P", "-c", program, tmp_path / "other"], timeout=120).returncode < 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be replaced")
def test_a_file_that_is_replaced_by_renaming_leaves_the_model_as_it_was(copied, tmp_path):
    lm = gemma3n.load(copied)
    before = lm.generate(IDS, **GREEDY)
    os.replace(shutil.copy(sys.executable, tmp_path / "new"), copied)
    lm.clear_cache()
    assert lm.generate(IDS, **GREEDY).logprobs == before.logprobs


def test_a_tensor_for_one_read_has_its_values_and_any_edits(tmp_path):
    count = 4 * pages.PAGE_SIZE
    (tmp_path / "file").write_bytes(torch.arange(count + 2.0).numpy().tobytes())
    values = MappedFile(tmp_path / "file").values(8, 4 * count, torch.float32).view(4, -1)
    assert torch.equal(for_one_read(values).flatten(), torch.arange(2.0, count + 2))
    assert (for_one_read(values) is not values) == (sys.platform == "linux" and pages._answers_rightly())
    values.data[3, 5] = -1
    assert for_one_read(values)[3, 5] == -1
