"""`lm.save` and `lm.to_transformers`."""

import shutil
import sys

import peft
import pytest
import torch
import transformers
from checkpoints import (
    PIECES,
    SHAPES,
    TEMPLATE,
    edit_json,
    gguf_contents,
    random_ids,
    reference_logits,
    relative_error,
    write_gguf,
)
from conversions import folder_bits, gguf_tensors, ignore_caveats, our_logits, save_model, transformers_logits

import gemma3n

pytestmark = [ignore_caveats, pytest.mark.usefixtures("no_gradients")]
IDS = random_ids(24)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def logits(lm):
    return lm.model(torch.tensor([IDS]))[0]


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama3"])
def test_edits_reach_both_formats_and_transformers(folders, tmp_path, name):
    lm = gemma3n.load(folders[name], dtype=torch.float32)
    lm.model.layers[1].mlp.up_proj.weight.mul_(-2)  # in place, in the file's mapping
    lm.model.norm.weight.add_(0.5)
    lm.model.lm_head.set_weight(lm.model.lm_head.weight.flip(0))  # which unties it
    edited = logits(lm)
    assert relative_error(edited, reference_logits(name, IDS)) > 0.5
    assert torch.equal(our_logits(lm.save(tmp_path / "m.gguf").path, IDS), edited)
    assert relative_error(transformers_logits(lm.save(tmp_path / "hf").path, IDS), edited) < 1e-4
    theirs = lm.to_transformers()
    assert relative_error(theirs(torch.tensor([IDS])).logits[0], edited) < 1e-4
    for weight in theirs.parameters():
        weight.zero_()
    assert torch.equal(logits(lm), edited)


def test_only_the_edited_tensor_changes(tmp_path):
    metadata, tensors = gguf_contents("gemma3n")
    tensors |= {name: tensors["blk.0" + name[5:]] for name in tensors if name.startswith(("blk.4.attn", "blk.5.attn"))}
    source = write_gguf(tmp_path / "m.gguf", metadata, tensors, "Q8_0")
    before = gguf_tensors(source)
    lm = gemma3n.load(source, dtype=torch.float32)
    lm.model.layers[0].mlp.up_proj.weight[3] = 0
    gate = lm.model.layers[0].mlp.gate_proj
    gate.set_weight(gate.dequantize() * 2)
    edited = logits(lm)
    after = gguf_tensors(lm.save(source, force=True).path)  # over the file that it has mapped
    assert {name for name in before if before[name] != after[name]} == {"blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"}
    assert torch.equal(logits(lm), edited) and torch.equal(our_logits(source, IDS), edited)
    assert gguf_tensors(lm.save(tmp_path / "q.gguf", type="q8_0").path)["blk.0.ffn_gate.weight"][0] == "Q8_0"
    assert relative_error(lm.to_transformers()(torch.tensor([IDS])).logits[0], edited) < 1e-4


@pytest.mark.parametrize("name", ["gemma3n", "gemma3"])
def test_an_unedited_model_is_saved_bit_for_bit(tmp_path, name):
    source = save_model(SHAPES[name], tmp_path / "source", torch.bfloat16)
    lm = gemma3n.load(source)
    assert folder_bits(lm.save(tmp_path / "saved").path) == folder_bits(source)
    theirs = lm.to_transformers()
    assert theirs.dtype == torch.bfloat16 and theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert lm.to_transformers(torch.float32).dtype == torch.float32


def test_transformers_generates_the_same(demo):
    exact, ids = gemma3n.load("demo", dtype=torch.float32), demo.tokenizer.encode("ROMEO:")
    theirs = demo.to_transformers().generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)
    assert theirs[0, len(ids) :].tolist() == exact.generate(ids, max_tokens=8, temperature=0).tokens


def test_a_module_that_no_file_can_hold_is_refused(fresh, tmp_path):
    lm = fresh()
    lm.model.layers[0].mlp.up_proj = torch.nn.Linear(64, 96)
    with pytest.raises(gemma3n.InvalidArgument, match=r"layers\.0\.mlp\.up_proj\.bias"):
        lm.save(tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_a_changed_structure_is_refused(fresh, tmp_path):
    swapped, denser = fresh(), fresh()
    layers = swapped.model.layers
    layers[0].mlp, layers[2].mlp = layers[2].mlp, layers[0].mlp  # a sparse one and a dense one
    denser.model.layers[0].mlp.sparsity.quantile = 0.0
    for lm in (swapped, denser):
        with pytest.raises(gemma3n.InvalidArgument, match="Only weights"):
            lm.save(tmp_path / "m.gguf")


def test_zero_rows_at_the_end_of_the_per_layer_table_are_kept(fresh, tmp_path):
    lm, ids = fresh(), [2, PIECES - 1, PIECES - 2, 7]
    lm.model.embed_tokens_per_layer.weight[-3:] = 0
    assert relative_error(our_logits(lm.save(tmp_path / "m.gguf").path, ids), lm.model(torch.tensor([ids]))[0]) < 1e-5


def test_the_saved_tokenizer_is_the_one_in_memory(folders, tmp_path):
    lm = gemma3n.load(gemma3n.convert_model(folders["gemma3n"], tmp_path / "base").path)
    gemma3n.convert_model("demo", tmp_path / "base", force=True)
    assert gemma3n.load(lm.save(tmp_path / "out").path).tokenizer.encode("the king") == lm.tokenizer.encode("the king")


def test_transformers_gets_named_templates_and_gemmas_sampling(folders, tmp_path):
    source = shutil.copytree(folders["gemma3n"], tmp_path / "source")
    templates = {"default": TEMPLATE, "tool_use": "{{ messages }}"}
    edit_json(
        source / "tokenizer_config.json", chat_template=[{"name": k, "template": v} for k, v in templates.items()]
    )
    saved = gemma3n.load(source).save(tmp_path / "out").path
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == templates
    defaults = (
        gemma3n.load(write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"))).to_transformers().generation_config
    )
    assert (defaults.do_sample, defaults.top_k, defaults.top_p) == (True, 64, 0.95)


def test_transformers_is_optional(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gemma3n.MissingExtra, match="pip install transformers"):
        demo.to_transformers()


def test_the_transformers_copy_names_no_repository_for_peft_to_look_up(demo):
    adapted = peft.get_peft_model(demo.to_transformers(), peft.LoraConfig(target_modules=["q_proj"]))
    assert adapted.peft_config["default"].base_model_name_or_path is None
