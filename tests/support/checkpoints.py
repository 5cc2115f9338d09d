"""Random models and their files, made with transformers, sentencepiece and gguf: none of our code."""

import io
import json
import random
import re
from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentencepiece import sentencepiece_model_pb2

from gemma3n.kernels.operation import OPERATIONS

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

W = 8
PIECES = 480
S, F = "sliding_attention", "full_attention"
_COMMON = {"vocab_size": 496, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA3N = _COMMON | {
    "model_type": "gemma3n_text",
    "num_hidden_layers": 6,
    "layer_types": [S, F, S, F, S, F],
    "num_kv_shared_layers": 2,
    "intermediate_size": 96,
    "activation_sparsity_pattern": [0.95, 0.7, 0.0, 0.0, 0.0, 0.0],
    "sliding_window": W,
    "vocab_size_per_layer_input": PIECES,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 32,
}
_LLAMA = _COMMON | {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 96, "bos_token_id": 2}
SHAPES = {
    "gemma3n": _GEMMA3N,
    "gemma3n-odd": _GEMMA3N
    | {
        "hidden_size": 42,
        "num_attention_heads": 6,
        "num_key_value_heads": 1,
        "head_dim": 10,
        "intermediate_size": [50, 33, 70, 16, 8, 41],
        "layer_types": [F, S, S, S, F, S],
        "num_kv_shared_layers": 4,
        "altup_num_inputs": 3,
        "altup_active_idx": 1,
        "hidden_size_per_layer_input": 5,
        "laurel_rank": 3,
        "final_logit_softcapping": 4.0,
        "rms_norm_eps": 1e-3,
        "rope_theta": 5e3,
        "rope_local_base_freq": 300.0,
        "tie_word_embeddings": False,
    },
    "gemma3n-unshared": _GEMMA3N | {"num_kv_shared_layers": 0, "altup_num_inputs": 2, "head_dim": 24},
    "gemma3n-deep": _GEMMA3N
    | {
        "num_hidden_layers": 30,
        "layer_types": [S, S, S, S, F] * 6,
        "num_kv_shared_layers": 10,
        "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 20,
    },
    "gemma3": _COMMON
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "intermediate_size": 96,
        "sliding_window": W,
        "query_pre_attn_scalar": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "llama": _LLAMA | {"eos_token_id": 1, "rope_theta": 700.0, "rms_norm_eps": 1e-3},
    "llama3": _LLAMA
    | {
        "eos_token_id": 1,
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
MARKERS = ["<start_of_turn>", "<end_of_turn>"]
USER_PIECES = ["\n", "\n\n", "▁▁", "▁▁▁▁", "\t", "<table>", "</table>"]
BOS, EOS, START_OF_TURN, END_OF_TURN = 2, 1, 4, 5


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(6, PIECES, count).tolist()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def randomised(settings):
    """transformers' own initialisation zeroes a tensor that hides the whole per-layer path."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings)).float().eval()
    centre = 0 if settings["model_type"] == "gemma3_text" else 1
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5 * (0.3 if "coefs" in name else 1))
                weight *= 20 if "modality_router" in name else 1
            else:
                weight.normal_(centre, 0.2)
                weight *= weight.shape[0] ** -0.5 if centre and "q_norm" in name else 1
    return model


@cache
def reference(name):
    return randomised(json.loads(json.dumps(SHAPES[name])))


@torch.no_grad()
def reference_logits(name, ids):
    """[tokens, vocab]"""
    return reference(name)(torch.tensor([ids]), use_cache=False).logits[0]


@cache
def tokenizer_model():
    """A tokenizer.model built like Gemma's: turn markers, runs of spaces and HTML tags are user-defined pieces."""
    rng = random.Random(0)
    syllables = [a + b for a in "bdfghklmnprstw" for b in "aeiou"] + ["the", "ing", "def", "return", "é", "1", "2"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(300)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=12)) + " <H_(x)>." for _ in range(500)),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        **{f"{name}_id": token for token, name in enumerate(["pad", "eos", "bos", "unk"])},
        **{f"{name}_piece": f"<{name}>" for name in ["pad", "eos", "bos", "unk"]},
        user_defined_symbols=MARKERS + USER_PIECES,
        byte_fallback=True,
        character_coverage=1.0,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def save_tokenizer(folder):
    (folder / "tokenizer.model").write_bytes(tokenizer_model())
    settings = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))


def save_folder(name, folder, **options):
    reference(name).save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    """A value of None removes the key."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def unused_kv(name, fill):
    """The tensors that Google's files carry in sharing layers."""
    config, state = reference(name).config, reference(name).state_dict()
    layers = range(config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0), config.num_hidden_layers)
    return {
        f"model.layers.{layer}.self_attn.{part}.weight": torch.full_like(
            state[f"model.layers.0.self_attn.{part}.weight"], fill
        )
        for layer in layers
        for part in ("k_proj", "v_proj", "k_norm")
    }


def make_multimodal(folder):
    """Google's layout: nested config in the launch-era spelling, unused K/V, and a shard with no text tensors."""
    text = json.loads((folder / "config.json").read_text())
    del text["rope_parameters"]
    text |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "query_pre_attn_scalar": 256}
    text |= {"intermediate_size": 96, "layer_types": [*text["layer_types"], S, S]}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text, "vision_config": {}}))
    tensors = load_file(folder / "model.safetensors") | unused_kv("gemma3n", 1.0)
    shards = {
        "model-00001-of-00002.safetensors": {"model.vision_tower.layers.0.weight": torch.ones(3)},
        "model-00002-of-00002.safetensors": {"model.audio_tower.steps": torch.ones(3).long()}
        | {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()},
    }
    for name, shard in shards.items():
        save_file(shard, folder / name)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={k: name for name in shards for k in shards[name]})


def gguf_contents(name, dialect="current"):
    """(metadata, tensors) as the converter of a dialect writes them: "current", "launch" or "ollama"."""
    config = reference(name).config
    architecture = config.model_type.removesuffix("_text")
    state = reference(name).state_dict() | unused_kv(name, float("nan"))
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors, stacks = {}, {}
    for source, weight in state.items():
        source = source.replace("correct_output_scale", "correct_output_scale.weight")
        if architecture == "gemma3" and source.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "llama" and re.search("[qk]_proj", source):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if stack := re.fullmatch(r"(model\.altup_\w+)\.\d+\.weight", source):
            stacks.setdefault(names.get_name(stack[1]) + ".weight", []).append(weight.numpy())
        else:
            tensors[names.get_name(source, try_suffixes=[".weight"])] = weight.numpy()
    tensors |= {stack: np.stack(parts) for stack, parts in stacks.items()}

    rope = config.rope_parameters.get(F, config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "rope.freq_base": float(rope["rope_theta"]),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    if architecture != "llama":
        keys["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / reference(name).model.rotary_emb.inv_freq).numpy()
    if architecture == "gemma3n":
        keys |= _gemma3n_keys(config, dialect)
        table = tensors["per_layer_token_embd.weight"]
        if dialect == "current":
            tensors["per_layer_token_embd.weight"] = np.pad(table, ((0, config.vocab_size - len(table)), (0, 0)))
        if dialect == "launch":
            tensors["token_embd.weight"] = tensors["token_embd.weight"][:PIECES]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    vocabulary = _vocabulary(dialect, len(tensors["token_embd.weight"]))
    return {"general.architecture": architecture} | metadata | vocabulary, tensors


def _gemma3n_keys(config, dialect):
    local_base = float(config.rope_parameters[S]["rope_theta"])
    quantiles = torch.distributions.Normal(0, 1).icdf(torch.tensor(config.activation_sparsity_pattern))
    keys = {
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "altup.active_idx": config.altup_active_idx,
        "altup.num_inputs": config.altup_num_inputs,
        "activation_sparsity_scale": quantiles.tolist(),
        "attention.sliding_window_pattern": [kind == S for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
    }
    return (
        keys
        | {
            "current": {"final_logit_softcapping": config.final_logit_softcapping, "rope.freq_base_swa": local_base},
            "launch": {
                "attention.shared_kv_layers": float(config.num_kv_shared_layers),
                "feed_forward_length": config.intermediate_size[0],
            },
            "ollama": {
                "attention.key_length": None,
                "attention.value_length": None,
                "head_dim": config.head_dim,
                "rope.freq_base_local": local_base,
            },
        }[dialect]
    )


def _vocabulary(dialect, size):
    entries = sentencepiece_model_pb2.ModelProto.FromString(tokenizer_model()).pieces
    padding = range(len(entries), size)
    pieces = [e.piece.replace("▁", " ") if e.type == 4 else e.piece for e in entries] + [f"[PAD{i}]" for i in padding]
    keys = {
        "model": "llama",
        "tokens": pieces,
        "scores": [e.score for e in entries] + [-1000.0 for _ in padding],
        "token_type": [3 if e.piece in ["<unk>", *MARKERS] else e.type for e in entries] + [5 for _ in padding],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if dialect != "ollama":
        keys |= {"add_bos_token": True, "add_space_prefix": False}
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}
    normal = [e.piece for e in entries if e.type == 1]
    keys |= {
        "model": "gpt2",
        "scores": [float(token) for token in range(size)],
        "token_type": [1 if kind == 6 else kind for kind in keys["token_type"]],
        "merges": [f"{p[:i]} {p[i:]}" for p in normal for i in range(1, len(p)) if p[:i] in normal and p[i:] in normal],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_gguf(path, metadata, tensors, matrix_type="F32", split=0):
    """Matrices whose rows are whole blocks get `matrix_type`. `split` is the number of tensors in a shard."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], split_max_tensors=split)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=gguf.GGMLQuantizationType[values[1]])
            continue
        quantizable = values.ndim > 1 and values.shape[-1] % 32 == 0 and not np.isnan(values).any()
        kind = gguf.GGMLQuantizationType[matrix_type if quantizable else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# Each operation's definition in torch.
references = SimpleNamespace(**{name: operation.reference for name, operation in OPERATIONS.items()})


def random_blocks(packing, rows, width, seed=0):
    """Random bytes that are valid for any GGML type: blocks with huge or non-finite scales are drawn again."""
    kind = gguf.GGMLQuantizationType[packing]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * width // values
    blocks = np.random.default_rng(seed).integers(0, 256, (64 + 24 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    sound = np.flatnonzero((peaks > 0.01) & (peaks < 50))
    return blocks[np.resize(sound, count)].reshape(rows, -1)
