"""Which type each tensor of a GGUF gets. The mixes are those of llama.cpp's quantizer."""

from ...kernels.unpack import block_size
from ...model import Config
from ..architectures import architecture_of
from ..checkpoint import DENSE_TYPES

# Each mix's main type, and its number in general.file_type.
MIXES = {
    "f32": ("F32", 0),
    "f16": ("F16", 1),
    "bf16": ("BF16", 32),
    "q8_0": ("Q8_0", 7),
    "q4_0": ("Q4_0", 2),
    "q4_1": ("Q4_1", 3),
    "q5_0": ("Q5_0", 8),
    "q5_1": ("Q5_1", 9),
    "q4_k_m": ("Q4_K", 15),
    "q5_k_m": ("Q5_K", 17),
    "q6_k": ("Q6_K", 18),
    "iq4_xs": ("IQ4_XS", 30),
    "iq4_nl": ("IQ4_NL", 25),
    "q2_k": ("Q2_K", 10),
    "q2_k_s": ("Q2_K", 21),
    "q3_k_m": ("Q3_K", 12),
    "q3_k_s": ("Q3_K", 11),
    "q3_k_l": ("Q3_K", 13),
    "q4_k_s": ("Q4_K", 14),
    "q5_k_s": ("Q5_K", 16),
}
_SMALLER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_ATTENTION_OUTPUT_TYPES = {"q2_k": "Q3_K", "q3_k_m": "Q4_K", "q3_k_l": "Q5_K"}
WRITABLE_TYPES = tuple(dict.fromkeys(kind for kind, _ in MIXES.values()))


def needs_float32(name: str, shape: tuple[int, ...], config: Config) -> bool:
    """llama.cpp computes with vectors, and with a few small matrices, in no other type."""
    return len(shape) == 1 or any(part in name for part in architecture_of(config).always_float32)


def fitted(kind: str, width: int) -> str:
    """`kind`, or its fallback where a row of `width` values is not a whole number of blocks."""
    for candidate in (kind, _SMALLER_BLOCKS.get(kind, kind)):
        values_per_block, _ = block_size(candidate)
        if width % values_per_block == 0:
            return candidate
    return "F16"


def matrix_type(name: str, width: int, mix: str, config: Config, has_imatrix: bool) -> str | None:
    """The type of the matrix with this GGUF name, or None if the mix leaves it as it is."""
    kind, _ = MIXES[mix]
    architecture = architecture_of(config)
    if kind in DENSE_TYPES:
        return kind
    if any(part in name for part in architecture.never_quantized):
        return None
    if name == "output.weight" or (config.tied_head and name.endswith("token_embd.weight")):
        kind = _head_type(kind, width)
    elif name.endswith("attn_v.weight"):
        kind = _value_type(mix, _layer(name), config) or kind
    elif name.endswith(("ffn_down.weight", "ffn_down_exps.weight")):
        kind = _down_type(mix, _layer(name), config.layers, has_imatrix) or kind
    elif name.endswith("attn_output.weight"):
        kind = _ATTENTION_OUTPUT_TYPES.get(mix, kind)
    return fitted(architecture.mixed_type(name, kind, config), width)


def _layer(name: str) -> int:
    return int(name.partition("blk.")[2].partition(".")[0])


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    if layer < layers // 8 or layer >= 7 * layers // 8:
        return True
    return (layer - layers // 8) % 3 == 2


def _head_type(kind: str, width: int) -> str:
    values_per_block, _ = block_size(kind)
    if kind == "Q8_0" or width % values_per_block != 0:
        return "Q8_0"
    return "Q6_K"


def _value_type(mix: str, layer: int, config: Config) -> str | None:
    """None leaves the mix's main type, here and below."""
    is_small = config.heads // config.kv_heads >= 4  # with grouped heads, more bits cost little
    match mix:
        case "q2_k" | "q2_k_s" if is_small:
            return "Q4_K"
        case "q2_k":
            return "Q3_K"
        case "q3_k_m":
            return "Q5_K" if layer < 2 else "Q4_K"
        case "q3_k_l":
            return "Q5_K"
        case "q4_k_s" if layer < 4:
            return "Q5_K"
        case "iq4_xs" | "iq4_nl" if is_small:
            return "Q5_K"
        case "q4_k_m" | "q5_k_m" if _gets_more_bits(layer, config.layers):
            return "Q6_K"
    return None


def _down_type(mix: str, layer: int, layers: int, has_imatrix: bool) -> str | None:
    is_early = layer < layers // 8
    match mix:
        case "q2_k":
            return "Q3_K"
        case "q2_k_s" if is_early:
            return "Q4_K"
        case "q3_k_m":
            return "Q5_K" if layer < layers // 16 else "Q4_K"
        case "q3_k_l":
            return "Q5_K"
        case "q4_k_s" if is_early:
            return "Q5_K"
        case "iq4_xs" | "iq4_nl" if is_early and not has_imatrix:
            return "Q5_K"
        case "q4_k_m" | "q5_k_m" if _gets_more_bits(layer, layers):
            return "Q6_K"
        case "q4_0" if is_early and has_imatrix:
            return "Q4_1"
        case "q5_0" if is_early and has_imatrix:
            return "Q5_1"
    return None
