"""Reads and writes sentence-transformers' files, which give an embedder's or a reranker's `PoolingConfig`.

Each setting that would change what sentence-transformers computes is used or refused.
"""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import BadCheckpoint, UnsupportedModel
from ...files.reading import read_text
from ...model import Config
from ...text import ChatTemplate
from ...text.embedding import ACTIVATIONS, PoolingConfig
from ..checkpoint import Checkpoint
from ..fields import Fields
from ..pooling_config import OWN_KEY, checked_limit, has_pooling_config, prompt_texts

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TRANSFORMER_FILES = tuple(f"sentence_{family}_config.json" for family in _FAMILIES)  # the first that exists counts
SETTINGS_FILES = (MODULES, _MODEL_SETTINGS, *_TRANSFORMER_FILES)

_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last"}  # ours, by their names there
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # the older spelling; the others are as in _POOLINGS
_LOADING_ONLY = {"dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "use_cache", "unpad_inputs"}
_NESTED = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
# The task, and the names of the output, in transformers and between the modules.
_EMBEDDER_OUTPUT = ("feature-extraction", "last_hidden_state", "token_embeddings")
_RERANKER_OUTPUT = ("sequence-classification", "logits", "scores")


def folder_pooling_config(
    folder: Path, outer: Fields, config: Config, template: ChatTemplate | None, usual: PoolingConfig
) -> PoolingConfig:
    """outer: config.json. usual: what holds where the folder says nothing."""
    is_reranker = config.is_reranker
    has_modules = (folder / MODULES).exists()
    if config.is_causal_lm or config.is_encoder:  # with this key, transformers changes the direction of attention
        _require(outer, "is_causal", config.is_causal_lm)
    pooling_config = usual
    is_converted = OWN_KEY in outer or OWN_KEY in outer.section("text_config")  # then `usual` has the limit
    if has_modules or (config.is_encoder and not is_converted):
        pooling_config = _with_tokenizer_settings(
            pooling_config, Fields.from_json(folder / "tokenizer_config.json", optional=True)
        )
    activation = outer.section("sentence_transformers").get("activation_fn", str, None)
    activation = activation or outer.get("sbert_ce_default_activation_function", str, None)
    if has_modules:
        about = Fields.from_json(folder / _MODEL_SETTINGS, optional=True)
        pooling_config = _with_model_settings(pooling_config, about, config)
        pooling_config = _with_transformer_settings(
            pooling_config, _transformer_settings(folder), is_reranker, template
        )
        pooling_config = _with_modules(pooling_config, folder, is_reranker)
        activation = about.get("activation_fn", str, activation)
    if is_reranker and activation:
        pooling_config = replace(pooling_config, activation=_activation(folder, activation))
    if pooling_config.limit and pooling_config.limit >= config.context_length:
        pooling_config = replace(pooling_config, limit=None)
    return pooling_config


def pooling_files(checkpoint: Checkpoint, config: Config) -> dict[str, bytes]:
    """By their paths in the folder. Without them, sentence-transformers would take the mean and use no prompt."""
    if not has_pooling_config(checkpoint):
        return {}
    pooling_config = checkpoint.pooling_config
    about: dict[str, Any] = {"prompts": dict(pooling_config.prompts), "default_prompt_name": pooling_config.usual_task}
    transformer: dict[str, Any] = {
        "max_seq_length": pooling_config.limit or config.context_length,
        "do_lower_case": pooling_config.lowercases,
    }
    documents: dict[str, Any] = {_MODEL_SETTINGS: about, _TRANSFORMER_FILES[0]: transformer}
    places = {"Transformer": ""}
    if config.is_reranker:
        about |= {
            "model_type": "CrossEncoder",
            "activation_fn": f"torch.nn.{pooling_config.activation}" if pooling_config.activation else None,
        }
        transformer["transformer_task"] = _RERANKER_OUTPUT[0]
    else:
        about |= {"similarity_fn_name": pooling_config.similarity, "truncate_dim": pooling_config.dimensions}
        mode = next(theirs for theirs, ours in _POOLINGS.items() if ours == pooling_config.pooling)
        documents["1_Pooling/config.json"] = {"word_embedding_dimension": config.vector_size, "pooling_mode": mode}
        places["Pooling"] = "1_Pooling"
        if pooling_config.normalize:
            places["Normalize"] = "2_Normalize"
    documents[MODULES] = [
        {"idx": index, "name": str(index), "path": place, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, place) in enumerate(places.items())
    ]
    return {name: (json.dumps(document, indent=2) + "\n").encode() for name, document in documents.items()}


def module_files(modules_path: Path) -> list[str]:
    """Where the settings of each module would be, from the model's folder."""
    return [f"{path}/config.json" for _, path in _modules(modules_path) if path]


def _modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each module. The library's own classes lose their package, which has moved."""
    try:
        listed = json.loads(read_text(path))
    except ValueError:
        raise BadCheckpoint(f"{path} is not sentence-transformers' list of modules") from None
    modules = []
    for index, values in enumerate(Fields({"a module": listed}, path).items("a module", dict)):
        module = Fields(values, path)
        kind = module.get("type", str)
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        place = module.get("path", str, f"{index}_{kind}" if index else "")
        if PurePosixPath(place).is_absolute() or ".." in PurePosixPath(place).parts:
            raise BadCheckpoint(f"{path} puts a module outside its folder, at {place!r:.80}")
        modules.append((kind, "/".join(PurePosixPath(place).parts)))
    return modules


def _with_modules(pooling_config: PoolingConfig, folder: Path, is_reranker: bool) -> PoolingConfig:
    modules = _modules(folder / MODULES)
    supported = ["Transformer"] if is_reranker else ["Transformer", "Pooling", "Normalize"]
    kinds = [kind for kind, _ in modules]
    if not kinds or kinds != supported[: len(kinds)]:
        raise UnsupportedModel(f"{folder} has the modules [{', '.join(kinds)}]; supported: [{', '.join(supported)}]")
    places = dict(modules)
    if places["Transformer"]:
        raise UnsupportedModel(f"{folder / MODULES} names the model in {places['Transformer']}, not this folder's")
    if "Pooling" in places:
        pooling = Fields.from_json(folder / places["Pooling"] / "config.json")
        pooling_config = replace(
            pooling_config, pooling=_pooling(pooling, has_prompts=any(pooling_config.prompts.values()))
        )
    if "Normalize" in places:
        normalize = Fields.from_json(folder / places["Normalize"] / "config.json", optional=True)
        for key in ("module_input_name", "module_output_name"):
            _require(normalize, key, "sentence_embedding")
    return replace(pooling_config, normalize="Normalize" in places)


def _pooling(settings: Fields, has_prompts: bool) -> str:
    flags = [key for key in settings.values if key.startswith("pooling_mode_") and settings.get(key, bool, False)]
    flagged = [flag.removeprefix("pooling_mode_") for flag in flags]
    modes = settings.items("pooling_mode", str, [_POOLING_FLAGS.get(flag, flag) for flag in flagged] or ["mean"])
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise UnsupportedModel(
            f"{settings.origin} asks for the pooling {' and '.join(modes)}; supported: one of {', '.join(_POOLINGS)}"
        )
    if has_prompts and modes != ["lasttoken"]:  # last-token pooling never includes the prompt
        _require(settings, "include_prompt", True)
    return _POOLINGS[modes[0]]


def _with_model_settings(pooling_config: PoolingConfig, about: Fields, config: Config) -> PoolingConfig:
    _require(about, "model_type", "CrossEncoder" if config.is_reranker else "SentenceTransformer")
    prompts = prompt_texts(about.section("prompts")) or pooling_config.prompts
    usual_task = about.get("default_prompt_name", str, None)
    if usual_task not in (None, "query", "document", *prompts):
        raise BadCheckpoint(f"{about.origin}: default_prompt_name is {usual_task!r:.40}, which is none of its prompts")
    dimensions = about.get("truncate_dim", int, None)
    if dimensions is not None and dimensions < 1:
        raise BadCheckpoint(f"{about.origin}: truncate_dim is {dimensions}, which leaves no vector")
    return replace(
        pooling_config,
        prompts=prompts,
        usual_task=usual_task,
        dimensions=dimensions if dimensions and dimensions < config.vector_size else None,
        similarity=about.get("similarity_fn_name", str, "cosine"),
    )


def _with_tokenizer_settings(pooling_config: PoolingConfig, settings: Fields) -> PoolingConfig:
    """Newer sentence-transformers save the token limit only in tokenizer_config.json. 1e30 means no limit."""
    _require(settings, "truncation_side", "right")
    limit = settings.raw("model_max_length")
    if isinstance(limit, int | float) and limit < 2**31:
        return replace(pooling_config, limit=checked_limit(settings, "model_max_length"))
    return pooling_config


def _transformer_settings(folder: Path) -> Fields:
    found = (Fields.from_json(folder / name, optional=True) for name in _TRANSFORMER_FILES)
    return next((settings for settings in found if settings.values), Fields({}, folder))


def _with_transformer_settings(
    pooling_config: PoolingConfig, settings: Fields, is_reranker: bool, template: ChatTemplate | None
) -> PoolingConfig:
    task, output, passed_on = _RERANKER_OUTPUT if is_reranker else _EMBEDDER_OUTPUT
    _require(settings, "transformer_task", task)
    _require(settings, "module_output_name", passed_on)
    modalities = settings.section("modality_config")
    for modality in modalities.values:
        _require(modalities.section(modality), "method", "forward")
        _require(modalities.section(modality), "method_output_name", output)
    if "message" in modalities and (is_reranker or not _passes_text_through(template)):
        raise UnsupportedModel(f"{settings.origin} has each text formatted by a chat template, which is not supported")

    limit = checked_limit(settings, "max_seq_length") or pooling_config.limit
    for key in _NESTED:
        nested = settings.section(key)
        limit = checked_limit(nested, "model_max_length") or limit
        _refuse_others(nested, {"model_max_length"})
    read = {"transformer_task", "module_output_name", "modality_config", "max_seq_length", "do_lower_case", *_NESTED}
    _refuse_others(settings, read)
    return replace(pooling_config, limit=limit, lowercases=settings.get("do_lower_case", bool, False))


def _passes_text_through(template: ChatTemplate | None) -> bool:
    """Whether the template only joins the prompt, as a system message, to the text. EmbeddingGemma's does."""
    messages: list[Any] = [{"role": "system", "content": "A prompt: "}, {"role": "user", "content": " A text. "}]
    return template is not None and template.render(messages, "<bos>", "<eos>", ask=False) == "A prompt:  A text. "


def _activation(folder: Path, class_path: str) -> str:
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in ACTIVATIONS:
        raise UnsupportedModel(f"{folder} has the activation {class_path!r:.80}; supported: {', '.join(ACTIVATIONS)}")
    return name


def _require(settings: Fields, key: str, supported: object) -> None:
    if settings.raw(key) not in (None, supported):
        raise _unsupported(settings, key)


def _refuse_others(settings: Fields, read: set[str]) -> None:
    for key in sorted(settings.values.keys() - read - _LOADING_ONLY):
        if settings.raw(key) not in (None, {}):
            raise _unsupported(settings, key)


def _unsupported(settings: Fields, key: str) -> UnsupportedModel:
    return UnsupportedModel(f"{settings.origin} sets {key} to {settings.raw(key)!r:.60}, which is not supported")
