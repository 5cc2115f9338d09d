"""MatFormer slices, against the same cuts made by hand in transformers."""

import json
import re
import warnings

import pytest
import torch
import transformers
from checkpoints import SHAPES, F, S, gguf_contents, random_ids, reference, relative_error, write_gguf
from conversions import LIKE_E2B, gguf_tensors, ignore_caveats, our_logits, save_model, transformers_logits

import gemma3n
from gemma3n import convert_model
from gemma3n.api.cli import main

IDS = random_ids(24)


@torch.no_grad()
def sliced_logits(model, kept, widths):
    config, state = model.config.to_dict(), {}
    layers, size = config["num_hidden_layers"], config.get("hidden_size_per_layer_input")
    for name, weight in model.state_dict().items():
        if layer := re.match(r"model\.layers\.(\d+)\.", name):
            if int(layer[1]) not in kept:
                continue
            new = kept.index(int(layer[1]))
            name = f"model.layers.{new}.{name[layer.end() :]}"
            if ".mlp." in name:
                weight = weight[:, : widths[new]] if "down" in name else weight[: widths[new]]
        elif "embed_tokens_per_layer" in name:
            weight = weight.unflatten(1, (layers, size))[:, kept].flatten(1)
        elif "per_layer_model_projection" in name:
            weight = weight.unflatten(0, (layers, size))[kept].flatten(0, 1)
        state[name] = weight
    for key in config.keys() & {"layer_types", "activation_sparsity_pattern"}:
        config[key] = [config[key][layer] for layer in kept]
    if size:
        config["num_kv_shared_layers"] = sum(layer >= layers - config["num_kv_shared_layers"] for layer in kept)
    config |= {"num_hidden_layers": len(kept), "intermediate_size": widths if size else widths[0]}
    small = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).float().eval()
    small.load_state_dict(state)
    return small(torch.tensor([IDS]), use_cache=False).logits[0]


@ignore_caveats
@pytest.mark.parametrize(
    ("name", "pruned", "widths"),
    [
        ("gemma3n", [4], [96] * 5),
        ("gemma3n", [0, 5], [64, 33, 96, 7]),
        ("gemma3n", [3, 5], [32] * 4),  # a donor can go with its readers
        ("gemma3", [1, 2], [50] * 5),
        ("llama", [0], [32]),
    ],
)
def test_slices_at_load_time_and_in_both_formats(folders, tmp_path, name, pruned, widths):
    kept = [layer for layer in range(SHAPES[name]["num_hidden_layers"]) if layer not in pruned]
    expected = sliced_logits(reference(name), kept, widths)
    cut = {"prune_layers": pruned, "ffn_widths": widths[0] if len(set(widths)) == 1 else widths}
    source = write_gguf(tmp_path / "source.gguf", *gguf_contents(name))
    found = [
        our_logits(folders[name], IDS, **cut),
        gemma3n.load(source, dtype=torch.float32, **cut).context().decode(IDS, logits="all"),
        our_logits(convert_model(folders[name], tmp_path / "m.gguf", **cut).path, IDS),
        transformers_logits(convert_model(source, tmp_path / "hf", **cut).path, IDS),
        transformers_logits(gemma3n.load(source, **cut).save(tmp_path / "saved").path, IDS),
    ]
    assert max(relative_error(logits, expected) for logits in found) < 1e-4


@ignore_caveats
def test_quantized_weights_are_cut_without_requantizing(tmp_path):
    source = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0")
    dense = gemma3n.load(source).to_transformers()
    result = convert_model(source, tmp_path / "cut.gguf", prune_layers=[4], ffn_widths=64)
    assert relative_error(our_logits(result.path, IDS), sliced_logits(dense, [0, 1, 2, 3, 5], [64] * 5)) < 1e-4
    before, after = gguf_tensors(source), gguf_tensors(result.path)
    assert after["blk.4.attn_q.weight"] == before["blk.5.attn_q.weight"]
    assert after["blk.4.ffn_down.weight"][0] == after["per_layer_token_embd.weight"][0] == "Q4_0"

    inside_a_block = sliced_logits(dense, list(range(6)), [40] * 6)
    assert relative_error(our_logits(source, IDS, ffn_widths=40), inside_a_block) < 1e-4
    result = convert_model(source, tmp_path / "odd.gguf", ffn_widths=40)
    assert result.tensors["blk.0.ffn_down.weight"].type == "F16"
    assert relative_error(our_logits(result.path, IDS), inside_a_block) < 1e-2


@pytest.mark.slow
def test_e2b_out_of_e4b(tmp_path):
    like_e4b = SHAPES["gemma3n"] | {
        "hidden_size": 8,
        "intermediate_size": 8200,
        "num_hidden_layers": 35,
        "layer_types": [S, S, S, S, F] * 7,
        "num_kv_shared_layers": 15,
        "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 25,
    }
    source = save_model(like_e4b, tmp_path / "e4b")
    assert main(["convert", str(source), str(tmp_path / "e2b"), "--slice", "e2b"]) == 0
    config = json.loads((tmp_path / "e2b/config.json").read_text())
    assert [config[key] for key in ("num_hidden_layers", "num_kv_shared_layers", "intermediate_size")] == [30, 10, 8192]
    e4b = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = sliced_logits(e4b, [*range(20), *range(25, 35)], [8192] * 30)
    assert torch.equal(transformers_logits(tmp_path / "e2b", IDS), expected)
    assert torch.equal(our_logits(source, IDS, slice="e2b"), our_logits(tmp_path / "e2b", IDS))


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"prune_layers": [2]}, "layer 2: it is the donor .* layer 4"),
        ({"prune_layers": [6]}, "0 to 5"),
        ({"prune_layers": [-1]}, "0 to 5"),
        ({"prune_layers": range(6)}, "every layer"),
        ({"prune_layers": "4"}, "whole number"),
        ({"ffn_widths": 97}, "1 to 96"),
        ({"ffn_widths": 0}, "1 to 96"),
        ({"ffn_widths": [32, 32]}, "2 FFN widths for 6 layers"),
        ({"slice": "e2b"}, "needs Gemma 3n E4B"),
        ({"slice": "e3b"}, "only named slice"),
        ({"slice": "e2b", "ffn_widths": 8}, "its own layers"),
    ],
)
def test_impossible_slices_are_refused(folders, tmp_path, cut, message):
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        gemma3n.load(folders["gemma3n"], **cut)
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        convert_model(folders["gemma3n"], tmp_path / "m.gguf", **cut)
    assert not list(tmp_path.iterdir())


def test_what_llama_cpp_cannot_run_is_said(tmp_path):
    source = save_model(LIKE_E2B, tmp_path / "hf")

    def said(**options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            convert_model(source, tmp_path / "m.gguf", dry_run=True, **options)
        return " ".join(str(warning.message) for warning in caught)

    assert said() == said(prune_layers=range(20, 25), ffn_widths=64) == ""
    assert "every 5th layer" in said(prune_layers=[20, 21, 22])
    assert re.search("llama.cpp won't run .* 20 layers own KV", said(prune_layers=[12]))
    assert "sparsity" in said(prune_layers=[3]) and "sparsity" not in said(prune_layers=[12])
    assert "one FFN width" in said(ffn_widths=[64] + [96] * 26)
    assert "logit cap" in said(override_kv={"gemma3n.final_logit_softcapping": 9})


def test_the_command_line_slices_at_load_time(folders, capsys):
    flags = ["--prune-layers", "4-5", "--prune-layers", "0", "--ffn-widths", "32,64,96"]
    assert (
        main(["generate", "the", "-m", str(folders["gemma3n"]), "--raw", "--json", "-n", "6", "--seed", "1", *flags])
        == 0
    )
    lm = gemma3n.load(folders["gemma3n"], prune_layers=[0, 4, 5], ffn_widths=[32, 64, 96])
    assert json.loads(capsys.readouterr().out)["logprobs"] == lm.generate("the", max_tokens=6, seed=1).logprobs
