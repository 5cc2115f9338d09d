"""What is particular to each family's files, and the variants that are refused by name."""

import copy
import json
import re
import shutil
import warnings

import numpy as np
import pytest
import torch
from checkpoints import edit_json, random_ids, relative_error, write_gguf
from conversions import TEXTS, folder_weights, gguf_metadata, gguf_values, ignore_caveats, our_logits, prose
from families import SEQ2SEQ, reference, reference_logits, sequence, world_tokens
from safetensors.torch import save_file

import gemma3n
from gemma3n.api.cli import main
from gemma3n.convert.hub.choice import choose_gguf
from gemma3n.convert.hub.names import parse_hub_name

pytestmark = ignore_caveats
IDS = random_ids(20)


@pytest.fixture
def contents(family, tmp_path):
    """The metadata and the tensors of a model's GGUF, to be changed and written again by the gguf package."""

    def read(name):
        path = gemma3n.convert_model(family(name), tmp_path / f"{name}.gguf").path
        return {key: value for key, (value, _) in gguf_metadata(path).items()}, gguf_values(path)

    return read


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("e2b", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("e2b", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn RoPE"),
        ("e2b", {"attention_bias": True}, "attention_bias"),
        ("e2b", {"per_layer_config": {"2": {"head_dim": 64}, "5": {"head_dim": 32}}}, "different heads"),
        ("granite", {"model_type": "granitemoeshared"}, "granitemoeshared"),
        ("deepseek", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("ministral", {"sliding_window": 4}, "without a window"),
        ("ministral", {"rope_parameters": {"rope_type": "yarn", "attention_factor": 2.0}}, "attention_factor"),
        ("rwkv", {"attn": {"layers": [1]}}, "attn"),
        ("flan", {"feed_forward_proj": "gated-silu"}, "gated-silu"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("reranker", {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
    ],
)
def test_a_variant_is_refused_by_name(family, tmp_path, name, changes, problem):
    edit_json(shutil.copytree(family(name), tmp_path / "m") / "config.json", **changes)
    with pytest.raises(gemma3n.UnsupportedModel, match=problem):
        gemma3n.load(tmp_path / "m")


@pytest.mark.parametrize("name", ["e2b", "26b", "granite", "deepseek", "ministral", "rwkv", "flan", "reranker"])
def test_a_damaged_config_gets_one_of_our_errors_or_loads(family, tmp_path, name):
    path = shutil.copytree(family(name), tmp_path / "m") / "config.json"
    for tokenizer in (*path.parent.glob("tokenizer*"), *path.parent.glob("*.txt")):
        tokenizer.unlink()
    settings, refused = json.loads(path.read_text()), 0
    for key in (key for key, value in settings.items() if type(value) in (int, float) and "token_id" not in key):
        for value in (0, -1, 2**40, "a"):
            path.write_text(json.dumps(settings | {key: value}))
            try:
                gemma3n.api.loading.open_source(path.parent)
            except gemma3n.Error:
                refused += 1
    assert refused > 20


def test_googles_layout_of_gemma_4(family, tmp_path):
    """Global keys for the full layers, a nested config, and unused K and V in the sharing layers."""
    folder = shutil.copytree(family("e2b"), tmp_path / "m")
    text, weights = json.loads((folder / "config.json").read_text()), folder_weights(folder)
    text = {key: text[key] for key in text.keys() - {"per_layer_config"}} | {
        "global_head_dim": 64,
        "num_global_key_value_heads": None,
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    for layer in (3, 4, 5):
        for part in ("k_proj", "v_proj", "k_norm"):
            key = f"model.layers.{{}}.self_attn.{part}.weight"
            weights[key.format(layer)] = weights[key.format(layer - 3)] + 1
    save_file(
        {name.replace("model.", "model.language_model.", 1): x.clone() for name, x in weights.items()},
        folder / "model.safetensors",
    )
    assert relative_error(our_logits(folder, IDS), reference_logits("e2b", IDS)) < 1e-4


def test_ollamas_dialect_of_gemma_4(contents, member, tmp_path):
    metadata, tensors = contents("26b")
    metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.add_bos_token": False}
    metadata["tokenizer.ggml.scores"] = [float(token) for token in range(512)]
    for layer in range(4):
        gate, up = np.split(tensors.pop(f"blk.{layer}.ffn_gate_up_exps.weight"), 2, 1)
        tensors |= {f"blk.{layer}.ffn_gate_exps.weight": gate, f"blk.{layer}.ffn_up_exps.weight": up}
        tensors[f"blk.{layer}.ffn_gate_inp.per_expert_scale"] = tensors.pop(f"blk.{layer}.ffn_down_exps.scale")
    blob = write_gguf(tmp_path / "sha256-0", metadata, tensors)
    for source in (blob, *(gemma3n.convert_model(blob, tmp_path / name).path for name in ("again", "again.gguf"))):
        lm = gemma3n.load(source)
        assert relative_error(our_logits(source, IDS), reference_logits("26b", IDS)) < 1e-4 and lm.has_chat_template
        assert list(map(lm.tokenizer.encode, TEXTS)) == list(map(member("26b").tokenizer.encode, TEXTS))
        assert lm.tokenizer.encode("a").count(2) == 1


def test_an_older_deepseek_gguf_has_the_expansion_whole(contents, tmp_path):
    metadata, tensors = contents("deepseek")
    for each in ("key", "value"):
        metadata[f"deepseek2.attention.{each}_length"] = metadata.pop(f"deepseek2.attention.{each}_length_mla")
    for i, layer in enumerate(reference("deepseek").model.layers):
        del tensors[f"blk.{i}.attn_k_b.weight"], tensors[f"blk.{i}.attn_v_b.weight"]
        tensors[f"blk.{i}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    path = write_gguf(tmp_path / "old.gguf", metadata | {"deepseek2.attention.head_count_kv": 4}, tensors)
    assert relative_error(our_logits(path, IDS), reference_logits("deepseek", IDS)) < 1e-4
    with pytest.raises(gemma3n.UnsupportedModel, match="DeepSeek-V3"):
        gemma3n.load(write_gguf(tmp_path / "v3.gguf", metadata | {"deepseek2.expert_gating_func": 2}, tensors))


def test_a_reranker_without_its_pooler_says_so(contents, tmp_path):
    metadata, tensors = contents("reranker")
    del tensors["cls.weight"], tensors["cls.bias"]
    with pytest.raises(gemma3n.BadCheckpoint, match="lacks the reranker's pooler"):
        gemma3n.load(write_gguf(tmp_path / "theirs.gguf", metadata, tensors))


def test_the_world_tokenizer_takes_the_longest_match_and_a_blank_line_ends_a_turn(member):
    lm, tokens = member("rwkv"), world_tokens()
    for text in (*TEXTS, prose()[:900], "it's a\"b \\n \u2028x 日本 日\n\n\n<s>"):
        data, expected = text.encode(), []
        while data:
            expected.append(tokens.index(longest := max(filter(data.startswith, tokens), key=len)) + 1)
            data = data[len(longest) :]
        assert lm.tokenizer.encode(text) == expected and lm.tokenizer.decode(expected) == text
    assert lm.tokenizer.decode(lm.encode_chat([{"role": "user", "content": "Hi"}])) == "User: Hi\n\nAssistant:"
    blank = {"logit_bias": {lm.tokenizer.encode("\n\n")[0]: 100}, "max_tokens": 3}
    assert lm.chat([{"role": "user", "content": "Hi"}], **blank).finish_reason == "stop"
    assert lm.generate("Hi", **blank).text == "\n" * 6


def test_a_world_vocabulary_may_have_trailing_spaces_but_may_not_lack_a_line(family, tmp_path):
    folder = shutil.copytree(family("rwkv"), tmp_path / "rwkv")
    path = folder / "rwkv_vocab_v20230424.txt"
    lines, tokens = path.read_bytes().splitlines(), world_tokens()
    path.write_bytes(b"  \r\n".join(lines))
    assert list(map(gemma3n.load(folder).tokenizer.backend.spell, range(1, len(tokens) + 1))) == tokens
    path.write_bytes(b"\n".join(lines[:256] + lines[257:]))
    with pytest.raises(gemma3n.BadCheckpoint, match="the id 258 stands where 257 belongs"):
        gemma3n.load(folder).generate("Hi", max_tokens=1)


def test_a_routers_choices_can_be_traced_and_edited(member):
    lm = member("granite")
    trace = lm.trace(IDS, "layers.1.router", "layers.1.experts.chosen", "layers.1.experts.shares")
    best = trace["layers.1.router"].topk(3)
    assert torch.equal(trace["layers.1.experts.chosen"].long(), best.indices)
    torch.testing.assert_close(trace["layers.1.experts.shares"], best.values.softmax(-1))
    with lm.edit({"layers.*.experts.chosen": torch.zeros_like}):
        forced = lm.context().decode(IDS)
        for layer in lm.model.layers:
            layer.experts.down_proj.weight.data[64:] = torch.nan
        assert torch.equal(lm.context().decode(IDS), forced) and relative_error(forced[0], trace.logits[-1]) > 0.01


@pytest.mark.parametrize(("quant", "chosen"), [("", "m-Q8_0"), (":Q8_0", "m-Q8_0"), (":mtp-m-Q4_0", "MTP/mtp-m-Q4_0")])
def test_a_drafter_in_a_repository_is_not_taken_for_the_model(quant, chosen):
    files = ["m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-Q4_0.gguf"]
    assert choose_gguf(parse_hub_name(f"owner/repo{quant}"), files) == [f"{chosen}.gguf"]


@pytest.mark.parametrize("name", ["26b", "granite", "deepseek", "rwkv"])
def test_quantizing_with_an_importance_matrix(family, name, tmp_path):
    (text := tmp_path / "text.txt").write_text(prose()[:2000], encoding="utf-8")
    assert main(["imatrix", "-m", str(family(name)), "-f", str(text), "-c", "64", "-o", str(tmp_path / "i.gguf")]) == 0
    paths = (
        gemma3n.convert_model(family(name), tmp_path / f"{n}.gguf", type="q4_0", imatrix=i).path
        for n, i in enumerate((None, tmp_path / "i.gguf"))
    )
    plain, weighted = map(gguf_values, paths)
    stacks = [key for key in plain if re.search("_exps.weight|_[kv]_b|channel_mix_key", key)]
    assert stacks and not any(np.array_equal(plain[key], weighted[key]) for key in stacks)


@pytest.mark.parametrize("name", ["26b", "granite", "ministral", "flan", "t5", "bert", "reranker", "embedding-gemma"])
@torch.no_grad()
def test_adapters_pass_between_us_and_peft(member, name, tmp_path):
    import peft

    lm, ids = member(name), torch.tensor([sequence(name, 20)])
    given = (
        dict(zip(("input_ids", "decoder_input_ids"), ids.tensor_split([9], 1), strict=True))
        if name in SEQ2SEQ
        else {"input_ids": ids}
    )

    def error(model):
        theirs, ours = model.eval()(**given)[0], lm.model(ids)
        return relative_error(ours[:, 0] if name == "reranker" else ours[:, -theirs.shape[1] :], theirs)

    targets = ["q_proj", "v_proj"] if name in ("26b", "granite") else "all-linear"
    model = peft.get_peft_model(
        copy.deepcopy(reference(name)), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "theirs")
    assert error(model) > 0.01
    with warnings.catch_warnings(action="ignore"):  # of an embedder's pooler
        lm.load_lora(tmp_path / "theirs").save(tmp_path / "ours")
    lm.load_lora(tmp_path / "ours")
    assert (
        error(model) < 1e-4
        and error(peft.PeftModel.from_pretrained(copy.deepcopy(reference(name)), tmp_path / "ours")) < 1e-4
    )


def test_a_source_is_text_and_its_reply_a_text_of_its_own(member):
    lm, seen = member("flan"), []
    ids = lm.tokenizer.encode("an </s> object <pad> \n")
    assert ids.count(1) == 1 and 0 not in ids and ids == lm.tokenizer.encode("an </s> object <pad>")
    with pytest.raises(gemma3n.InvalidArgument, match="ends this model's source"):
        lm.generate("an </s> object", special=True)
    reply = lm.generate(
        ids, max_tokens=3, ignore_eos=True, logits_processor=lambda ids, scores: seen.append(ids) or scores
    )
    assert seen[-1].tolist() == [[0, *reply.tokens[:2]]]
    with pytest.raises(gemma3n.InvalidArgument, match="a character that this model's vocabulary lacks"):
        lm.generate("a", schema={"const": "\u65e5"})
