"""One of Ollama's models as a `Checkpoint`. Each layer that changes its results is used, or else refused."""

from dataclasses import replace
from typing import Any

from ...errors import UnsupportedModel
from ..checkpoint import Checkpoint, sampling_defaults
from ..default_options import GGUF_KEY
from ..fields import Fields
from ..gguf.read import SAMPLING_KEYS, read_gguf
from ..provenance import Provenance
from .chat import chat_template
from .store import Manifest

_USED_LAYERS = {"model", "projector", "template", "prompt", "system", "messages", "params", "license"}
_IGNORED_LAYERS = {"draft", "embed"}  # a drafter changes only the speed, and Ollama itself ignores "embed"
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")} | {
    "repeat_penalty": "repetition_penalty"
}


def read_ollama(manifest: Manifest) -> Checkpoint:
    model, *other_shards = manifest.layers["model"]
    _check_layers(manifest)
    checkpoint = read_gguf(model, other_shards)
    params = Fields({}, f"Ollama's {manifest.name}")
    for blob in manifest.layers.get("params", []):
        params = params.updated(Fields.from_json(blob).values)
    gguf_values = checkpoint.gguf_values
    if params.values:  # a conversion must not copy the defaults that the parameters replace
        overridden = (GGUF_KEY, *(f"general.sampling.{key}" for key in SAMPLING_KEYS))
        gguf_values = {key: value for key, value in gguf_values.items() if key not in overridden}
    return replace(
        checkpoint,
        chat_template=chat_template(manifest, checkpoint),
        sampling=_sampling(manifest, params, checkpoint),
        options=checkpoint.options | _options(params, checkpoint),
        gguf_values=gguf_values,
        provenance=_with_licences(checkpoint.provenance, manifest),
        projector=manifest.layers.get("projector", [None])[0],
    )


def _with_licences(provenance: Provenance, manifest: Manifest) -> Provenance:
    texts = [blob.read_text("utf-8", "replace") for blob in manifest.layers.get("license", []) if blob.is_file()]
    own = provenance.notices.get("LICENSE", "")
    joined = "\n\n".join(dict.fromkeys(text.strip() for text in (own, *texts) if text))
    return replace(provenance, notices=provenance.notices | {"LICENSE": joined + "\n"}) if texts else provenance


def _check_layers(manifest: Manifest) -> None:
    if adapters := manifest.layers.get("adapter"):
        raise _refusal(manifest, "an ADAPTER", "".join(f" --lora {adapter}" for adapter in adapters))
    if unknown := manifest.layers.keys() - _USED_LAYERS - _IGNORED_LAYERS:
        raise _refusal(manifest, f"a layer of the unknown kind {min(unknown)!r}")
    if len(manifest.layers.get("projector", [])) > 1:
        raise _refusal(manifest, "several projectors", " --media PROJECTOR")


def _sampling(manifest: Manifest, params: Fields, checkpoint: Checkpoint) -> dict[str, float]:
    if params.get("typical_p", float, 1.0) < 1:
        raise _refusal(manifest, "the parameter typical_p, which is not supported")
    sampling = checkpoint.sampling | sampling_defaults(params, _SAMPLING)
    window = params.get("repeat_last_n", int, -1)
    if window == 0:  # Ollama's way to switch the penalty off
        sampling.pop("repetition_penalty", None)
    elif window > 0 and sampling.get("repetition_penalty", 1) != 1:
        raise _refusal(manifest, "the parameter repeat_last_n, and our repetition penalty covers the whole text")
    return sampling


def _options(params: Fields, checkpoint: Checkpoint) -> dict[str, Any]:
    """The other parameters, such as num_ctx, are about Ollama's use of the machine, or it no longer reads them."""
    options: dict[str, Any] = {}
    for penalty in ("presence_penalty", "frequency_penalty"):
        if penalty in params:
            options[penalty] = params.get(penalty, float)
    if params.get("seed", int, -1) >= 0:
        options["seed"] = params.get("seed", int)
    if params.get("num_predict", int, -1) > 0:
        options["max_tokens"] = params.get("num_predict", int)
    tokenizer = checkpoint.tokenizer
    stop_tokens = {tokenizer.piece(token) for token in tokenizer.stop_ids} if tokenizer else set()
    if stops := [stop for stop in params.items("stop", str, []) if stop and stop not in stop_tokens]:
        options["stop"] = stops
    return options


def _refusal(manifest: Manifest, cause: str, flags: str = "") -> UnsupportedModel:
    model = manifest.layers["model"][0]
    return UnsupportedModel(f"Ollama's {manifest.name} has {cause}. Name its files instead: -m {model}{flags}")
