"""Changed architectures: mechanisms left out, layers rearranged, registered subclasses and live slices."""

import copy
import dataclasses
import json
import subprocess
import sys
import warnings
from itertools import product

import pytest
import torch
from built import build, plain_config
from checkpoints import gguf_contents, random_ids, relative_error, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gemma3n
from gemma3n.engine.saving.fingerprint import fingerprint
from gemma3n.model import Gemma3, Gemma3Config, Gemma3n, Gemma3nConfig, Gemma3nLayer, Llama

pytestmark = pytest.mark.filterwarnings(
    "ignore:llama.cpp won't", "ignore:transformers won't", "ignore:.*has no tokenizer"
)
IDS = random_ids(20)


@torch.no_grad()
def dense(lm):
    return lm.model(torch.tensor([IDS]))[0]


def assert_runs_and_survives(lm, folder, **options):
    """Step by step over a cache, and from a file of each format, it gives the logits of its dense forward."""
    expected, context = dense(lm), lm.context()
    cached = torch.cat([context.decode(IDS[:12]), *(context.decode([token]) for token in IDS[12:])])
    assert relative_error(cached, expected[11:]) < 1e-4
    for name in ("model.gguf", "folder"):
        loaded = gemma3n.load(lm.save(folder / name, **options).path, dtype=torch.float32)
        assert type(loaded.model) is type(lm.model) and relative_error(dense(loaded), expected) < 1e-4
    return loaded


@pytest.mark.parametrize(("streams", "rank", "size"), list(product((1, 3), (0, 8), (0, 8))))
def test_each_mechanism_can_be_left_out_with_its_weights(demo, tmp_path, replays, streams, rank, size):
    config = plain_config("gemma3n", streams=streams, laurel_rank=rank, per_layer_size=size, shared_kv_layers=2)
    lm = build(config)
    names = " ".join(lm.model.state_dict())
    assert ("altup" in names, "laurel" in names, "per_layer" in names) == (streams > 1, rank > 0, size > 0)
    lm.model.loss(torch.tensor([IDS])).backward()
    assert [name for name, weight in lm.model.named_parameters() if weight.grad is None] == []
    loaded = assert_runs_and_survives(lm, tmp_path)
    assert replays and fingerprint(loaded.model) == fingerprint(lm.model)
    is_marked = json.loads((tmp_path / "folder/config.json").read_text())["model_type"].endswith("gemma3n-only")
    assert is_marked == (streams == 1 or not rank or not size)


def test_with_none_of_the_three_it_is_gemma_3_but_for_the_norm_of_the_values():
    lm = build(plain_config("gemma3n", streams=1, laurel_rank=0, per_layer_size=0))
    plain = Gemma3(Gemma3Config(**dataclasses.asdict(plain_config("gemma3"))))
    plain.load_state_dict(lm.model.state_dict())
    for layer in lm.model.layers:
        layer.self_attn.v_norm = None
    assert relative_error(dense(lm), plain(torch.tensor([IDS]))[0]) < 1e-5


def test_a_file_that_has_altup_on_one_stream_keeps_it(tmp_path):
    import transformers
    from checkpoints import SHAPES, randomised

    theirs = randomised(SHAPES["gemma3n"] | {"altup_num_inputs": 1})
    theirs.save_pretrained(tmp_path / "theirs")
    lm = gemma3n.load(tmp_path / "theirs", dtype=torch.float32)
    assert relative_error(dense(lm), theirs(torch.tensor([IDS])).logits[0]) < 1e-4
    assert_runs_and_survives(lm, tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "folder").altup_num_inputs == 1


def test_laurel_can_be_taken_out_of_a_loaded_model(fresh, tmp_path):
    lm = fresh()
    for layer in lm.model.layers:
        layer.laurel = None
    lm.model.config = dataclasses.replace(lm.model.config, laurel_rank=0)
    assert_runs_and_survives(lm, tmp_path)


# Rearranged layers


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama", "e4b"])
@settings(max_examples=6)
@given(data=st.data())
def test_any_order_of_layers_runs_and_is_saved(folders, family, tmp_path_factory, name, data):
    lm = gemma3n.load(family(name) if name == "e4b" else folders[name], dtype=torch.float32)
    lm.generate(IDS, max_tokens=2)
    layers = list(lm.model.layers)
    later = data.draw(st.lists(st.tuples(st.sampled_from(layers), st.booleans()), max_size=5))
    later += [(layers[1], False)] if name == "e4b" else []  # its folder must end in a full layer
    del lm.model.layers[2:]
    lm.model.layers.extend(copy.deepcopy(layer) if is_copy else layer for layer, is_copy in later)
    assert lm.model.config.layers == 2 + len(later)
    assert lm.generate(IDS, max_tokens=1, temperature=0, ignore_eos=True).tokens == [dense(lm)[-1, :480].argmax()]
    assert_runs_and_survives(lm, tmp_path_factory.mktemp("saved"))


def test_a_deleted_layer_is_a_pruned_one_and_adapters_follow(fresh, tmp_path):
    lm = fresh()
    lm.new_lora(targets=["per_layer_model_projection", "q_proj"])
    del lm.model.layers[0]
    assert torch.equal(dense(lm), dense(fresh(prune_layers=[0])))
    for name, weight in lm.model.named_parameters():
        if name.endswith(".b"):
            weight.data.normal_()
    assert_runs_and_survives(lm, tmp_path)


def test_a_new_layer_can_be_inserted_and_layers_that_do_not_fit_are_refused(fresh, tmp_path):
    lm = fresh()
    model, before = lm.model, fingerprint(lm.model)
    model.layers.insert(2, Gemma3nLayer(model.config, 1))
    assert model.config.sliding[:4] == (True, False, False, True)
    assert_runs_and_survives(lm, tmp_path)
    del model.layers[2]
    lm.model.layers[0], lm.model.layers[4] = lm.model.layers[4], lm.model.layers[0]
    for use in (lambda: dense(lm), lambda: lm.generate(IDS), lambda: lm.save(tmp_path / "x.gguf")):
        with pytest.raises(gemma3n.InvalidArgument, match="no longer fit together: a layer shares KV"):
            use()
    lm.model.layers[0], lm.model.layers[4] = lm.model.layers[4], lm.model.layers[0]
    assert fingerprint(model) == before


def test_a_repeated_layer_is_traced_and_edited_at_one_place(fresh):
    lm, twin = fresh(), fresh()
    lm.model.layers.insert(1, lm.model.layers[0])
    twin.model.layers.insert(1, copy.deepcopy(twin.model.layers[0]))
    traces = []
    for each in (lm, twin):
        with each.edit({"layers.1.mlp": lambda x: 3 * x}):
            traces.append(each.trace(IDS, "layers.*", "layers.*.input"))
    assert list(traces[0]) == list(traces[1]) and all(map(torch.equal, *(each.values() for each in traces)))


# Registered subclasses

SOURCE = """
import dataclasses, torch, gemma3n
from torch import nn
from gemma3n.model import Gemma3n, Gemma3nConfig

@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedConfig(Gemma3nConfig):
    gains: tuple = (1.0, (2, "two"))
    width: int

class Gate(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mix = nn.Linear(config.hidden_size, config.width)
        self.back = nn.Parameter(torch.randn(config.width, 1, config.hidden_size))
        self.strength = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("order", torch.randperm(config.hidden_size))
        self.register_buffer("offset", torch.randn(config.hidden_size), persistent=False)

    def forward(self, x):
        return x + self.strength * (self.mix(x).tanh() @ self.back[:, 0]).index_select(-1, self.order) + self.offset

class Gated(Gemma3n):
    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.Sequential(self.norm, Gate(config), Gate(config))
        for layer in self.layers:
            layer.laurel = Gate(config)

    def from_streams(self, streams):
        return super().from_streams(streams) * self.config.gains[0]
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "gated.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gated", raising=False)
    return __import__("gated")


def gated(own, demo, **changes):
    fields = dataclasses.asdict(plain_config("gemma3n", vocab_size=1024, per_layer_vocab_size=1024))
    return gemma3n.from_model(own.Gated(own.GatedConfig(**fields | {"width": 5} | changes)).eval(), demo.tokenizer)


def test_a_registered_subclass_is_replayed_saved_and_loaded(own, demo, tmp_path, replays):
    lm = gated(own, demo, gains=(0.5, (1, "one")))
    with pytest.raises(gemma3n.InvalidArgument, match=r"Call gemma3n.register\(Gated\)"):
        lm.save(tmp_path / "model.gguf")
    assert gemma3n.register(own.Gated) is own.Gated
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not replayed")
        loaded = assert_runs_and_survives(lm, tmp_path)
    assert replays and loaded.model.config == lm.model.config and fingerprint(loaded.model) == fingerprint(lm.model)
    assert loaded.generate("ROMEO:", seed=0, max_tokens=9).text == lm.generate("ROMEO:", seed=0, max_tokens=9).text
    before = fingerprint(lm.model)
    lm.model.config = dataclasses.replace(lm.model.config, gains=(2.0,))
    assert fingerprint(lm.model) != before

    gemma3n.convert_model(tmp_path / "folder", tmp_path / "q8.gguf", type="q8_0")
    packed = gemma3n.load(tmp_path / "q8.gguf", dtype=torch.float32)
    assert packed.model.layers[0].mlp.up_proj.packing == "Q8_0" and relative_error(dense(packed), dense(loaded)) < 0.1
    packed.new_lora()
    assert len(packed.slice(prune_layers=[1]).generate("ROMEO:", max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.slow
def test_another_process_must_register_the_class_and_nothing_is_imported_for_it(own, demo, tmp_path):
    gemma3n.register(own.Gated)
    lm = gated(own, demo)
    paths = [str(lm.save(tmp_path / name).path) for name in ("model.gguf", "folder")]
    program = f"""if True:
        import sys, gemma3n
        for path in {paths}:
            try:
                gemma3n.load(path)
            except gemma3n.UnsupportedModel as error:
                print("gemma3n.register(Gated)" in str(error), "gated" in sys.modules)
        import gated
        gemma3n.register(gated.Gated)
        print(*(gemma3n.load(path).model.config.width for path in {paths}))"""
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stdout
    assert output.split() == ["True", "False"] * 2 + ["5", "5"]


def test_a_subclass_without_a_config_of_its_own(tmp_path):
    @gemma3n.register
    class Doubled(Llama):
        def logits(self, hidden):
            return 2 * super().logits(hidden)

    assert_runs_and_survives(gemma3n.from_model(Doubled(plain_config("llama"))), tmp_path)
    assert type(assert_runs_and_survives(build(plain_config("llama")), tmp_path / "plain").model) is Llama


def test_what_a_file_cannot_hold_is_refused(own, demo, tmp_path):
    class Loose(Gemma3n):
        def __init__(self, config: Gemma3nConfig):
            super().__init__(config)
            self.table = torch.arange(3.0)

    gemma3n.register(own.Gated)
    gemma3n.register(Loose)
    for call, message in [
        (lambda: gated(own, demo, gains=(1.0, abs)).save(tmp_path / "a"), "the config's gains"),
        (lambda: gemma3n.from_model(Loose(plain_config("gemma3n"))).save(tmp_path / "a"), "register_buffer"),
        (lambda: gemma3n.register(Gemma3n), "your own subclass"),
        (lambda: gemma3n.register(nn.Linear), "your own subclass"),
        (lambda: gemma3n.register(Loose, Gemma3Config), "must derive from Gemma3nConfig"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            call()


def test_from_model_takes_a_tokenizer_of_transformers(folders, family):
    import transformers

    for folder in (folders["gemma3n"], family("granite")):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        lm = gemma3n.from_model(Llama(plain_config("llama", vocab_size=1024)), theirs)
        text = "To be,\n  or naïve"
        assert lm.tokenizer.encode(text) == theirs.encode(text) and theirs.eos_token_id in lm.tokenizer.stop_ids
        assert lm.has_chat_template == bool(theirs.chat_template)


# 4-D masks


@pytest.mark.parametrize("name", ["llama", "gemma3n"])
def test_a_4_d_mask(folders, name):
    from checkpoints import reference

    model, ids = gemma3n.load(folders[name], dtype=torch.float32).model, torch.tensor([IDS[:8], IDS[8:16]])
    mask = (torch.rand(2, 4, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(8).bool()
    added = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo().min)
    found = model(ids, attention_mask=mask)
    assert relative_error(found, reference(name)(ids, attention_mask=added).logits) < 1e-4
    assert torch.equal(model(ids, attention_mask=added), found)
    assert relative_error(model(ids, attention_mask=mask, keep=torch.tensor([2, 7])), found[:, [2, 7]]) < 1e-5

    ids, causal = torch.tensor([IDS]), torch.ones(1, 1, 20, 20).tril()
    assert torch.equal(model(ids, attention_mask=causal.bool()), model(ids))  # longer than the window, which holds
    assert model(ids, attention_mask=causal < 0).isfinite().all()
    for wrong, message in [(causal, "not with 1.0"), (causal[..., 1:], "must be .1 or 1, 4 or 1, 20, 20")]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            model(ids, attention_mask=wrong)


# Live slices


@pytest.mark.parametrize("kind", ["F32", "F16", "Q4_0", "Q8_0"])
@pytest.mark.parametrize("cut", [{"ffn_widths": 64, "prune_layers": [0, 4]}, {"ffn_widths": [32, 96, 40, 7, 64, 64]}])
def test_a_live_slice_is_the_loaded_one_to_the_bit(tmp_path, kernel_set, kind, cut):
    path = write_gguf(tmp_path / "model.gguf", *gguf_contents("gemma3n"), kind)
    lm, loaded = gemma3n.load(path), gemma3n.load(path, **cut)
    before, live = dense(lm), lm.slice(**cut)
    assert live.model.config == loaded.model.config and torch.equal(dense(live), dense(loaded))
    options = {"max_tokens": 6, "seed": 0, "ignore_eos": True}
    tolerance = 1e-5 if kernel_set == "reference" else 0  # torch's own products round by the layout in memory
    expected = pytest.approx(loaded.generate(IDS, **options).logprobs, abs=tolerance, rel=0)
    assert live.generate(IDS, **options).logprobs == expected
    assert torch.equal(dense(lm), before)


def test_a_live_slice_shares_the_memory_drafts_trains_and_is_saved(tmp_path):
    lm = gemma3n.load(write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0"), dtype=torch.float32)
    lm.new_lora()
    for name, weight in lm.model.named_parameters():
        if name.endswith(".b"):
            weight.data.normal_(std=0.1)
    small = lm.slice(ffn_widths=64, prune_layers=[1])
    addresses = {tensor.data_ptr() for tensor in lm.model.state_dict().values()}
    assert {tensor.data_ptr() for tensor in small.model.state_dict().values()} <= addresses
    assert_runs_and_survives(small, tmp_path, type="f32")
    small.model.loss(torch.tensor([IDS])).backward()
    assert small.model.layers[0].mlp.down_proj.adapters[0].a.grad.any()

    options = {"max_tokens": 20, "seed": 0, "ignore_eos": True}
    drafted = lm.generate(IDS, draft=small, **options)
    assert drafted.drafted_tokens and drafted.tokens == lm.generate(IDS, **options).tokens
    before = small.generate(IDS, **options).logprobs
    lm.model.layers[0].mlp.down_proj.weight.data[:] = 0
    assert small.generate(IDS, **options).logprobs != before
    small.close()
    assert len(lm.generate(IDS, **options).tokens) == 20
    with pytest.raises(gemma3n.InvalidArgument, match="donor"):
        lm.slice(prune_layers=[3])


def swapped(lm):
    layers = lm.model.layers
    layers[0], layers[1] = layers[1], layers[0]
    return lm


def test_what_names_layers_by_their_places_refuses_to_outlast_a_move(demo):
    context, adapter = demo.context(), demo.new_lora()
    context.decode(IDS)
    demo.generate(IDS, max_tokens=1)
    swapped(demo)
    assert demo.score(IDS, [5]) == swapped(gemma3n.load("demo")).score(IDS, [5])
    with pytest.raises(gemma3n.InvalidArgument, match="their order"):
        context.decode([5])
    with pytest.raises(gemma3n.InvalidArgument, match="would adapt other layers"):
        demo.set_lora(adapter)
    with pytest.raises(gemma3n.InvalidArgument, match="save and load"):
        demo.new_lora(targets=["per_layer_model_projection"])


def test_a_repeated_layer_takes_nothing_that_is_meant_for_one_place(demo):
    vector = demo.derive_control_vector(["AB"], ["ab"])
    demo.model.layers.insert(3, demo.model.layers[1])
    demo.set_control_vector(vector, layers=[2])
    for call in (lambda: demo.set_control_vector(vector, layers=[1]), demo.new_lora):
        with pytest.raises(gemma3n.InvalidArgument, match="deepcopy"):
            call()


def test_a_slice_neither_keeps_a_hook_nor_drops_an_adapter(demo):
    with demo.model.norm.register_forward_hook(lambda *_: None), pytest.raises(gemma3n.InvalidArgument, match="hooks"):
        demo.slice(ffn_widths=64)
    demo.new_lora()
    with pytest.raises(gemma3n.InvalidArgument, match="its parent's adapters"):
        demo.slice(ffn_widths=64).new_lora()


class Idiomatic(Gemma3n):
    """Integers, tied weights, a looped layer, torch's containers, and a constructor that reads a tensor."""

    def __init__(self, config):
        super().__init__(config)
        self.rates = torch.linspace(0.5, 1, config.layers).tolist()
        self.register_buffer("primes", torch.tensor([[2654435761, -16777217]]))
        self.register_buffer("flags", torch.tensor([True, False, True]), persistent=False)
        self.maps = nn.ModuleDict({name: nn.Linear(config.hidden_size, config.hidden_size) for name in "ab"})
        self.maps.b.weight = self.maps.a.weight
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(config.hidden_size))])
        self.layers[1].mlp = self.layers[0].mlp

    def from_streams(self, streams):
        return self.maps.b(self.maps.a(super().from_streams(streams))) * self.gains[0] * self.rates[1]


@pytest.mark.filterwarnings("error:.*replay")
def test_a_registered_class_may_use_torchs_idioms(tmp_path, replays):
    gemma3n.register(Idiomatic)
    config = plain_config("gemma3n")
    lm = gemma3n.from_model(Idiomatic(dataclasses.replace(config, ffn_widths=config.ffn_widths[:1] * config.layers)))
    loaded = assert_runs_and_survives(lm, tmp_path).model
    assert replays and loaded.maps.b.weight is loaded.maps.a.weight
    rounded = gemma3n.load(lm.save(tmp_path / "rounded", type="bf16").path).model
    assert rounded.primes.tolist() == [[2654435761, -16777217]] and rounded.flags.tolist() == [True, False, True]
