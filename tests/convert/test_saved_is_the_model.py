"""A saved model gives the logits of the model in memory, here and in transformers, or `save` refuses."""

import dataclasses
import shutil

import pytest
import torch
import transformers
from adapters import in_peft, logits_of, randomise
from built import CHANGES, PLAIN, build, changes_for, plain_config, random_config
from checkpoints import random_ids, relative_error
from conversions import gguf_metadata, ignore_caveats, our_logits, transformers_logits
from places import DATA

import gemma3n
from gemma3n.engine.context import Context
from gemma3n.model.blocks import RMSNorm, SiLU
from gemma3n.model.specs import ExpertsSpec
from gemma3n.model.weights import Linear

pytestmark = [ignore_caveats, pytest.mark.filterwarnings("ignore:.*has no tokenizer")]
IDS = random_ids(20)
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]


def assert_gguf_is(lm, path):
    assert relative_error(our_logits(lm.save(path).path, IDS), logits_of(lm, IDS)) < 1e-4


def assert_folder_is(lm, path):
    folder, expected = lm.save(path).path, logits_of(lm, IDS)
    assert relative_error(our_logits(folder, IDS), expected) < 1e-4
    if lm.model.config.is_variant:
        with pytest.raises(ValueError, match="does not recognize this architecture"):
            transformers_logits(folder, IDS)
    elif lm.model.config.architecture != "rwkv7":  # which transformers lacks
        assert relative_error(transformers_logits(folder, IDS), expected) < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PLAIN)
def test_a_gguf_holds_any_config_and_a_folder_holds_or_refuses_it(tmp_path, name, seed):
    lm = build(random_config(name, seed))
    assert_gguf_is(lm, tmp_path / "m.gguf")
    try:
        assert_folder_is(lm, tmp_path / "hf")
    except gemma3n.InvalidArgument as error:
        assert "Write a GGUF instead" in str(error)
        assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize("name", PLAIN)
def test_every_config_that_is_accepted_decodes_as_its_dense_forward(name):
    for change in changes_for(name):
        try:
            config = plain_config(name, **change)
        except gemma3n.InvalidArgument:
            continue
        lm = build(config)
        context = Context(lm.model, 32, cache_dtype=torch.float32)
        cached = torch.cat([context.decode(part, logits="all") for part in (IDS[:9], IDS[9:10])])
        assert relative_error(cached, logits_of(lm, IDS)[:10]) < 1e-4, change


def test_the_first_layer_of_rwkv_cannot_be_moved():
    model = build(plain_config("rwkv")).model
    model.layers[0], model.layers[2] = model.layers[2], model.layers[0]
    with pytest.raises(gemma3n.InvalidArgument, match="must stay first"):
        model(torch.tensor([[3, 4]]))


def test_the_random_configs_vary_every_field():
    varied = {field for change in CHANGES for field in change}
    sizes = {"vocab_size", "hidden_size", "context_length", "image_id", "audio_id", "video_id"}
    for kind, required in PLAIN.values():
        assert {field.name for field in dataclasses.fields(kind)} <= varied | sizes | required.keys()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in PLAIN),
        *((name, {"attention_scale": 0.3}) for name in ("gemma3", "gemma3n", "gemma4")),
        ("llama", {"window": 7, "rope_base_sliding": 3.0}),  # without effect, since no layer slides
        ("deepseek", {"experts": ExpertsSpec(4, 1, 16, joined=True)}),
    ],
)
def test_defaults_and_any_attention_scale_fit_a_folder(tmp_path, name, changes):
    assert_folder_is(build(plain_config(name, **changes)), tmp_path / "hf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"logit_cap": 1.0}, "no place for logit_cap=1.0"),
        ({"sliding": (True, False) * 2, "window": 4}, "no place for sliding=.* and window=4"),
        ({"ffn_widths": (32, 32, 16, 32)}, "one FFN width"),
        ({"heads": 3}, "heads divides"),
    ],
)
def test_a_refusal_names_the_field(tmp_path, changes, cause):
    lm = build(plain_config("llama", **changes))
    for attempt in (lambda: lm.save(tmp_path / "hf"), lm.to_transformers):
        with pytest.raises(gemma3n.InvalidArgument, match=cause):
            attempt()


def test_a_replaced_config_is_the_one_that_is_saved(fresh, tmp_path):
    lm = fresh()
    before = logits_of(lm, IDS)
    lm.model.config = dataclasses.replace(lm.model.config, logit_cap=0.5)
    assert relative_error(logits_of(lm, IDS), before) > 0.1
    assert_gguf_is(lm, tmp_path / "m.gguf")
    assert_folder_is(lm, tmp_path / "hf")


class Halved(Linear):
    def forward(self, x):
        return super().forward(x) / 2


def halve(module, args, output):
    return output / 2


EDITS = {
    r"norm\.eps": lambda model: setattr(model.norm, "eps", 0.1),
    r"self_attn\.scale": lambda model: setattr(model.layers[1].self_attn, "scale", 0.5),
    r"embed_tokens\.scale": lambda model: setattr(model.embed_tokens, "scale", torch.tensor(2.0)),
    r"scale_corrected_output": lambda model: setattr(model.layers[1], "scale_corrected_output", False),
    r"frequencies": lambda model: model.frequencies["full"].mul_(0.5),
    r"act_fn is a SiLU": lambda model: setattr(model.layers[1].mlp, "act_fn", SiLU()),
    r"sparsity was removed": lambda model: setattr(model.layers[0].mlp, "sparsity", None),
    r"sparsity was added": lambda model: setattr(model.layers[3].mlp, "sparsity", model.layers[0].mlp.sparsity),
    r"up_proj\.bias": lambda model: setattr(model.layers[1].mlp.up_proj, "bias", torch.ones(96)),
    r"up_proj is a Halved": lambda model: setattr(model.layers[1].mlp.up_proj, "__class__", Halved),
    r"patched method, forward": lambda model: setattr(model.layers[1].laurel, "forward", lambda x: x),
    r"patched method, route": lambda model: setattr(model.layers[1].altup, "route", lambda x: x[..., :4]),
    r"laurel has a hook": lambda model: model.layers[1].laurel.register_forward_hook(halve),
    r"self_attn has a hook": lambda model: model.layers[1].self_attn.register_attention_hook(
        "weights", torch.zeros_like
    ),
    r"layers no longer fit together": lambda model: model.layers.insert(0, model.layers[5]),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_change_that_no_file_holds_is_refused_by_name(fresh, tmp_path, cause):
    lm = fresh()
    EDITS[cause](lm.model)
    with pytest.raises(gemma3n.InvalidArgument, match=cause):
        lm.save(tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_class_patches_and_edits_are_refused_only_while_they_last(fresh, tmp_path, monkeypatch):
    lm = fresh()
    with monkeypatch.context() as patches:
        patches.setattr(RMSNorm, "forward", lambda self, x: x)
        with pytest.raises(gemma3n.InvalidArgument, match="class RMSNorm, which has a patched method"):
            lm.save(tmp_path / "m.gguf")
    with lm.edit({"layers.1.laurel": lambda x: x * 0}), pytest.raises(gemma3n.InvalidArgument, match=r"lm\.edit"):
        lm.to_transformers()
    lm.model.norm.forward = lm.model.norm.forward  # as undoing a patch leaves it
    lm.model.norm.note = "mine"
    lm.model.norm.register_full_backward_hook(lambda *_: None)
    assert_gguf_is(lm, tmp_path / "m.gguf")


def test_repeated_reordered_and_deleted_layers_are_saved(tmp_path):
    lm = build(plain_config("gemma3"))
    layers = lm.model.layers
    lm.model.layers = torch.nn.ModuleList([layers[3], layers[0], layers[0]])
    lm.model.config = dataclasses.replace(lm.model.config, ffn_widths=(32,) * 3, sliding=(False,) * 3, norm_eps=0.01)
    assert_gguf_is(lm, tmp_path / "m.gguf")
    assert_folder_is(lm, tmp_path / "hf")


def test_a_shared_module_is_saved_at_each_place_with_its_adapter(tmp_path):
    lm = build(plain_config("llama"))
    randomise(lm.new_lora(targets=["up_proj"]))
    lm.model.layers[2].mlp = lm.model.layers[0].mlp
    assert_folder_is(lm, tmp_path / "hf")


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_an_adapter_suits_both_forms_of_a_model_whose_folder_has_scaled_queries(tmp_path, name):
    lm = build(plain_config(name, attention_scale=0.7))
    folder, file = lm.save(tmp_path / "hf").path, lm.save(tmp_path / "m.gguf").path
    adapter = randomise(lm.new_lora(targets=["q_proj"], train=["q_norm"] if name == "gemma3" else []))
    expected, saved = logits_of(lm), [adapter.save(tmp_path / "peft")]
    if not adapter.weights:
        saved.append(adapter.save(tmp_path / "a.gguf"))
    for base in (folder, file):
        for path in saved:
            reloaded = gemma3n.load(base, dtype=torch.float32)
            reloaded.load_lora(path)
            assert relative_error(logits_of(reloaded), expected) < 1e-4
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert relative_error(logits_of(in_peft(theirs, saved[0])), expected) < 1e-4


def test_a_sliced_folder_that_transformers_would_misread_is_closed_to_it(family, tmp_path):
    source = shutil.copytree(family("31b"), tmp_path / "source")
    with pytest.warns(RuntimeWarning, match="marked as for gemma3n only.*last layer"):
        folder = gemma3n.convert_model(source, tmp_path / "cut", prune_layers=[3]).path
    with pytest.raises(ValueError, match="for-gemma3n-only"):
        transformers.AutoConfig.from_pretrained(folder)
    assert torch.equal(our_logits(folder, IDS), our_logits(source, IDS, prune_layers=[3]))


def test_the_mark_goes_once_the_model_is_one_that_llama_cpp_runs(tmp_path):
    config = plain_config("llama", attention_scale=0.25, sliding=(False, False, False, True), window=4)
    marked = build(config).save(tmp_path / "m.gguf").path
    assert gguf_metadata(marked)["general.architecture"][0] == "llama-for-gemma3n-only"
    keys = gguf_metadata(gemma3n.convert_model(marked, tmp_path / "cut.gguf", prune_layers=[3]).path)
    assert keys["general.architecture"][0] == "llama"
    assert not any(key.startswith("gemma3n_only.") for key in keys)


def test_the_sample_of_a_marked_file_still_opens():
    """It was written once, and must never be regenerated."""
    config = gemma3n.load(DATA / "model-v1-for-gemma3n-only.gguf").model.config
    assert (config.architecture, config.sliding, config.window) == ("llama", (True, False), 4)
    assert config.sparsity_quantiles == (1.5, None)
