"""YaRN's RoPE scaling in config.json and in GGUF."""

from typing import Any

from ....errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ....model.families.yarn import Yarn
from ...fields import Fields
from ..hf_keys import short

_SCALING = "rope.scaling."
_OWN_MSCALE = "yarn_mscale"  # a GGUF key of our own, written only where llama.cpp would assume another value


def hf_rope(settings: Fields) -> Fields:
    """All that config.json says of RoPE, in either spelling."""
    base = Fields({"rope_theta": settings.raw("rope_theta")}, settings.origin)
    return base.updated(settings.get("rope_parameters", dict, {})).updated(settings.get("rope_scaling", dict, {}))


def read_hf(settings: Fields) -> tuple[Yarn | None, Fields]:
    """The scaling, and the settings without it."""
    rope = hf_rope(settings)
    if rope.get("type", str, rope.get("rope_type", str, "")) != "yarn":
        return None, settings
    if "attention_factor" in rope or rope.raw("truncate") is False:
        raise UnsupportedModel(f"{settings.origin} sets YaRN's attention_factor or truncate, which is not supported")
    more = {
        key: rope.get(key, float) for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim") if rope.raw(key)
    }
    plain = settings.updated({"rope_scaling": None, "rope_parameters": {"rope_theta": rope.raw("rope_theta")}})
    return _checked(rope, rope.get("factor", float), rope.get("original_max_position_embeddings", int), **more), plain


def write_hf(yarn: Yarn | None) -> dict[str, Any]:
    if yarn is None:
        return {"rope_type": "default"}
    numbers = {key: short(value) for key, value in vars(yarn).items() if value and key != "original_context"}
    return numbers | {"rope_type": "yarn", "original_max_position_embeddings": yarn.original_context}


def read_gguf(keys: Fields, unit: float, usual_mscale: float | None) -> tuple[Yarn | None, Fields]:
    """The scaling, and the keys without it.

    unit: the file stores `mscale_all_dim` times this.
    usual_mscale: the `mscale` that llama.cpp assumes, or None if it assumes `mscale_all_dim`.
    """
    own = Fields(keys.values, keys.origin, keys.prefix + _SCALING)
    if own.raw("type") != "yarn":
        return None, keys
    if "yarn_attn_factor" in own or "attn_factor" in own or own.raw("yarn_truncate") is False:
        raise UnsupportedModel(f"{keys.origin} sets YaRN's attention factor or truncation, which is not supported")
    all_dim = round(own.get("yarn_log_multiplier", float, 0.0) / unit, 6)
    betas = own.get("yarn_beta_fast", float, Yarn.beta_fast), own.get("yarn_beta_slow", float, Yarn.beta_slow)
    mscale = own.get(_OWN_MSCALE, float, assumed_mscale(all_dim, usual_mscale))
    yarn = _checked(keys, own.get("factor", float), own.get("original_context_length", int), *betas, mscale, all_dim)
    return yarn, keys.updated({f"{_SCALING}type": "none"})


def write_gguf(yarn: Yarn | None, unit: float, usual_mscale: float | None) -> dict[str, Any]:
    if yarn is None:
        return {}
    numbers = {"factor": yarn.factor, "yarn_beta_fast": yarn.beta_fast, "yarn_beta_slow": yarn.beta_slow}
    numbers["yarn_log_multiplier"] = yarn.mscale_all_dim * unit
    if llama_cpp_assumes(yarn, usual_mscale):
        numbers[_OWN_MSCALE] = yarn.mscale
    keys = {"type": "yarn", "original_context_length": yarn.original_context}
    keys |= {key: float(value) for key, value in numbers.items()}
    return {_SCALING + key: value for key, value in keys.items()}


def assumed_mscale(all_dim: float, usual: float | None) -> float:
    if not all_dim or usual is None:
        return all_dim
    return usual


def llama_cpp_assumes(yarn: Yarn | None, usual_mscale: float | None) -> list[str]:
    if yarn is None:
        return []
    assumed = assumed_mscale(yarn.mscale_all_dim, usual_mscale)
    return [] if yarn.mscale == assumed else [f"that YaRN's mscale is {assumed:g}"]


def _checked(settings: Fields, *values: Any, **more: Any) -> Yarn:
    try:
        return Yarn(*values, **more)
    except InvalidArgument as error:
        raise BadCheckpoint(f"{settings.origin}: {error}") from None
