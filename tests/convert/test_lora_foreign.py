"""Adapters as other trainers leave them: MLX's, and PEFT's with whole weights or a chat template."""

import copy
import json

import pytest
import torch
import transformers
from adapters import IDS, logits_of, randomise, save_peft
from checkpoints import SHAPES, edit_json, gguf_contents, reference, relative_error, write_gguf
from conversions import folder_weights, gguf_metadata, ignore_caveats, our_logits, save_model, transformers_logits
from safetensors.torch import load_file, save_file

import gemma3n
from gemma3n import convert_model

pytestmark = ignore_caveats
WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
TEMPLATE = "{% for m in messages %}{{ m.role }} says {{ m.content }}\n{% endfor %}"


@torch.no_grad()
def save_mlx(name, folder, prefix="model."):
    """Saves an adapter as mlx_lm.lora does. Returns the reference model with it added in, as mlx_lm.fuse adds it."""
    torch.manual_seed(2)
    model, tensors, scale = copy.deepcopy(reference(name)), {}, 20.0
    for path in ("embed_tokens", "layers.0.self_attn.q_proj", "layers.1.mlp.down_proj"):
        weight = model.model.get_submodule(path).weight
        inputs_by_outputs = weight if path == "embed_tokens" else weight.T
        a, b = 0.05 * torch.randn(len(inputs_by_outputs), 3), 0.05 * torch.randn(3, inputs_by_outputs.shape[1])
        inputs_by_outputs += scale * a @ b
        tensors |= {f"{prefix}{path}.lora_a": a, f"{prefix}{path}.lora_b": b}
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    edit_json(folder / SETTINGS, fine_tune_type="lora", lora_parameters={"rank": 3, "scale": scale, "dropout": 0.0})
    return model


@pytest.mark.parametrize(
    ("name", "prefix"), [("gemma3n", "model.language_model."), ("gemma3", "language_model.model."), ("llama", "model.")]
)
def test_an_mlx_adapter_gives_the_logits_of_the_fused_model(folders, tmp_path, name, prefix):
    folder = tmp_path / "adapters"
    expected, lm = logits_of(save_mlx(name, folder, prefix)), gemma3n.load(folders[name], dtype=torch.float32)
    assert relative_error(logits_of(lm), expected) > 0.05
    merged = convert_model(folders[name], tmp_path / "merged", merge_lora=folder).path
    assert relative_error(transformers_logits(merged, IDS), expected) < 1e-4
    lm.load_lora(folder)
    assert relative_error(logits_of(lm), expected) < 1e-4
    lm.set_lora(None)
    lm.load_lora((folder / "adapters.safetensors").rename(folder / "0000100_adapters.safetensors"))
    assert relative_error(logits_of(lm), expected) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fine_tune_type": "dora"}, "MLX fine-tune of type dora.*mlx_lm.fuse"),
        ({"fine_tune_type": "full"}, "MLX fine-tune of type full"),
        ({"lora_parameters": None, "alpha": 0.1}, "no lora_parameters.scale"),
        ({"lora_parameters": {"scale": float("nan")}}, "the scale is nan"),
    ],
)
def test_an_mlx_folder_that_is_not_plain_lora_is_named(fresh, tmp_path, settings, message):
    save_mlx("gemma3n", tmp_path / "a")
    edit_json(tmp_path / "a" / SETTINGS, **settings)
    with pytest.raises(gemma3n.BadCheckpoint, match=message):
        fresh().load_lora(tmp_path / "a")


@torch.no_grad()
def save_with_whole_modules(name, folder, modules, **settings):
    model = save_peft(name, folder, modules_to_save=modules, **settings)
    for path, weight in model.named_parameters():
        if ".modules_to_save." in path:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.mark.parametrize(
    ("name", "modules", "settings"),
    [
        ("gemma3n", ["lm_head", "embed_tokens"], {}),
        ("gemma3n", ["embed_tokens"], {}),
        ("gemma3n", ["embed_tokens"], {"ensure_weight_tying": True}),
        ("gemma3", ["input_layernorm", "lm_head"], {}),
        ("llama", ["layers.1.self_attn", "lm_head"], {"target_modules": ["up_proj"]}),
    ],
)
def test_modules_to_save_are_merged_as_peft_runs_them(folders, tmp_path, name, modules, settings):
    expected = logits_of(save_with_whole_modules(name, tmp_path / "a", modules, **settings))
    folder = convert_model(folders[name], tmp_path / "merged", merge_lora=tmp_path / "a").path
    assert relative_error(transformers_logits(folder, IDS), expected) < 1e-4
    base = write_gguf(tmp_path / "base.gguf", *gguf_contents(name))
    file = convert_model(base, tmp_path / "merged.gguf", merge_lora=tmp_path / "a").path
    assert relative_error(our_logits(file, IDS), expected) < 1e-4


def test_whole_modules_that_cannot_be_applied_say_what_to_do(fresh, folders, tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    for folder in (first, second):
        save_with_whole_modules("gemma3n", folder, ["lm_head"])
    with pytest.raises(gemma3n.UnsupportedModel, match=r"modules_to_save: lm_head\.weight.*--merge-lora"):
        fresh().load_lora(first)
    with pytest.raises(gemma3n.InvalidArgument, match=r"both replace lm_head\.weight"):
        convert_model(folders["gemma3n"], tmp_path / "m", merge_lora={first: 1, second: 1})
    save_file(load_file(first / WEIGHTS) | {"base_model.model.lm_head.weight": torch.ones(498, 64)}, first / WEIGHTS)
    with pytest.raises(gemma3n.BadCheckpoint, match=r"vocabulary of 498, and this model has 496"):
        convert_model(folders["gemma3n"], tmp_path / "m", merge_lora=first)


def test_a_saved_head_loses_the_rows_for_images_that_the_base_lacks(tmp_path):
    narrow = {"vocab_size": 262_144, "hidden_size": 4, "num_attention_heads": 2, "head_dim": 2}
    base, head = save_model(SHAPES["gemma3"] | narrow, tmp_path / "base"), torch.randn(262_400, 4)
    folder = gemma3n.load(base).new_lora().save(tmp_path / "a")
    save_file(load_file(folder / WEIGHTS) | {"base_model.model.lm_head.weight": head}, folder / WEIGHTS)
    edit_json(folder / SETTINGS, modules_to_save=["lm_head"])
    merged = convert_model(base, tmp_path / "merged", merge_lora=folder).path
    assert torch.equal(folder_weights(merged)["lm_head.weight"], head[:262_144])


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_goes_into_a_merge_and_through_both_forms(fresh, folders, tmp_path, file):
    save_peft("gemma3n", tmp_path / "a")
    (tmp_path / "a" / file).write_text(TEMPLATE if file.endswith("jinja") else json.dumps({"chat_template": TEMPLATE}))
    folder = convert_model(folders["gemma3n"], tmp_path / "merged", merge_lora=tmp_path / "a").path
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    lm = fresh()
    again = lm.load_lora(lm.load_lora(tmp_path / "a").save(tmp_path / "a.gguf")).save(tmp_path / "b")
    for scale, is_adapters in [(1, True), (0, False)]:
        merged = convert_model(folders["gemma3n"], tmp_path / f"{scale}.gguf", merge_lora={again: scale}).path
        assert (gguf_metadata(merged)["tokenizer.chat_template"][0] == TEMPLATE) == is_adapters
    (again / "chat_template.jinja").write_text(TEMPLATE + "!")
    with pytest.raises(gemma3n.InvalidArgument, match="different chat templates"):
        convert_model(folders["gemma3n"], tmp_path / "m", merge_lora={again: 1, tmp_path / "a": 1}, dry_run=True)


def test_an_adapters_template_holds_while_it_is_in_use_unless_one_was_named(fresh, tmp_path):
    save_peft("gemma3n", tmp_path / "a")
    (tmp_path / "a/chat_template.jinja").write_text("{% for m in messages %}a {{ m.content }}{% endfor %}")
    lm, named, messages = fresh(), fresh(chat_template="gemma"), [{"role": "user", "content": "b"}]
    own = lm.encode_chat(messages)
    lm.load_lora(tmp_path / "a")
    named.load_lora(tmp_path / "a")
    assert lm.encode_chat(messages) == lm.tokenizer.encode("a b") != own == named.encode_chat(messages)
    lm.set_lora(None)
    assert lm.encode_chat(messages) == own


def with_tensors(folder, tensors):
    save_file(load_file(folder / WEIGHTS) | tensors, folder / WEIGHTS)
    return folder


def test_a_towers_factors_are_left_out_only_if_they_change_nothing_or_on_request(fresh, folders, tmp_path):
    expected, tower = logits_of(save_peft("gemma3n", tmp_path)), "base_model.model.model.audio_tower.q_proj"
    with_tensors(tmp_path, {f"{tower}.lora_A.weight": torch.ones(4, 4), f"{tower}.lora_B.weight": torch.zeros(4, 4)})
    fresh().load_lora(tmp_path)
    with_tensors(tmp_path, {f"{tower}.lora_B.weight": torch.ones(4, 4)})
    with pytest.raises(gemma3n.UnsupportedModel, match=r"audio_tower.*--no-media"):
        fresh().load_lora(tmp_path)
    with pytest.raises(gemma3n.UnsupportedModel, match=r"audio_tower.*--no-media"):
        convert_model(folders["gemma3n"], tmp_path / "m.gguf", merge_lora=tmp_path)
    text_only = fresh(media=False)
    text_only.load_lora(tmp_path)
    assert relative_error(logits_of(text_only), expected) < 1e-4
    merged = convert_model(folders["gemma3n"], tmp_path / "m.gguf", merge_lora=tmp_path, media=False).path
    assert relative_error(our_logits(merged, IDS), expected) < 1e-4


@pytest.mark.parametrize("name", ["gemma3n", "llama"])
@torch.no_grad()
def test_a_base_table_that_was_trained_is_merged_or_refused_and_a_mere_copy_is_not(folders, tmp_path, name):
    model = save_peft(name, tmp_path / "a", target_modules=["embed_tokens", "q_proj"])
    model.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    lm = gemma3n.load(folders[name], dtype=torch.float32)
    lm.load_lora(tmp_path / "a")
    assert relative_error(logits_of(lm), logits_of(model)) < 1e-4
    gemma3n.load(write_gguf(tmp_path / "q.gguf", *gguf_contents(name), "Q4_0")).load_lora(tmp_path / "a")

    model.get_input_embeddings().base_layer.weight[IDS[3]] *= -1
    model.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    with pytest.raises(gemma3n.UnsupportedModel, match=r"embed_tokens\.weight.*--merge-lora"):
        lm.load_lora(tmp_path / "a")
    merged = convert_model(folders[name], tmp_path / "merged", merge_lora=tmp_path / "a").path
    assert relative_error(transformers_logits(merged, IDS), logits_of(model)) < 1e-4


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_an_earlier_template_does_not_pass_for_a_new_adapters(fresh, tmp_path, file):
    lm, settings = fresh(), {"chat_template": TEMPLATE, "padding_side": "left"}
    (tmp_path / file).write_text(TEMPLATE if file.endswith("jinja") else json.dumps(settings))
    with pytest.raises(gemma3n.FileAccessError, match=r"holds a chat template.*--force"):
        lm.new_lora().save(tmp_path)
    assert lm.load_lora(lm.new_lora().save(tmp_path, force=True)).chat_template is None
    if file == "tokenizer_config.json":
        assert json.loads((tmp_path / file).read_text()) == {"padding_side": "left"}


def test_a_models_template_is_never_removed_for_an_adapter(fresh, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.raises(gemma3n.FileAccessError, match="holds a model"):
        fresh().new_lora().save(tmp_path, force=True)
    assert (tmp_path / "chat_template.jinja").read_text() == TEMPLATE


@pytest.mark.parametrize(("target", "label"), [("q_proj", "gemma3n"), ("modality_router", "gemma3n-for-gemma3n-only")])
@pytest.mark.filterwarnings("ignore:llama.cpp cannot adapt")
def test_an_adapter_that_llama_cpp_would_not_apply_is_marked(fresh, tmp_path, target, label):
    lm = fresh()
    path = randomise(lm.new_lora(targets=[target])).save(tmp_path / "a.gguf")
    expected = logits_of(lm)
    assert gguf_metadata(path)["general.architecture"][0] == label
    lm.load_lora(path)
    assert torch.equal(logits_of(lm), expected)
