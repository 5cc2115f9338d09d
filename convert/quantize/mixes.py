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
}
_SMALLER_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
WRITABLE_TYPES = (*(kind for kind, _ in MIXES.values()), "IQ4_NL")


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
        kind = _value_type(kind, _layer(name), config)
    elif name.endswith(("ffn_down.weight", "ffn_down_exps.weight")):
        kind = _down_type(kind, _layer(name), config.layers, has_imatrix)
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


def _value_type(kind: str, layer: int, config: Config) -> str:
    if kind in ("Q4_K", "Q5_K") and _gets_more_bits(layer, config.layers):
        return "Q6_K"
    if kind == "IQ4_XS" and config.heads // config.kv_heads >= 4:
        return "Q5_K"
    return kind


def _down_type(kind: str, layer: int, layers: int, has_imatrix: bool) -> str:
    if kind in ("Q4_K", "Q5_K") and _gets_more_bits(layer, layers):
        return "Q6_K"
    if layer >= layers // 8:
        return kind
    upgrades = {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if has_imatrix else {"IQ4_XS": "Q5_K"}
    return upgrades.get(kind, kind)
