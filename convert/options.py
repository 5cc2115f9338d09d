"""The options of a conversion, checked before anything is read."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import InvalidArgument
from ..files.reading import user_path
from .checkpoint import DENSE_TYPES
from .quantize.mixes import MIXES, WRITABLE_TYPES


@dataclass(frozen=True)
class WriteOptions:
    mix: str | None  # a key of MIXES; None keeps every value as it is
    tensor_types: dict[re.Pattern[str], str]
    overrides: dict[str, Any]
    imatrix: Path | None
    shard_size: int | None
    is_calibrated: bool = False
    size: int | None = None  # the most bytes. The mix is then "q8_0", until `types_for_size` are known
    types_for_size: Mapping[str, str] = field(default_factory=dict)  # by GGUF's names

    @classmethod
    def checked(
        cls, to_gguf: bool, mix: object, tensor_types: object, overrides: object, imatrix: object, shard_size: object
    ) -> "WriteOptions":
        if imatrix is not None and not isinstance(imatrix, str | os.PathLike):
            raise InvalidArgument(f"imatrix must be a path, not {imatrix!r}")
        checked_mix = None if mix is None else _one_of("the type", mix, MIXES).lower()
        types_by_pattern = {}
        for text, kind in _mapping("tensor_types", tensor_types).items():
            pattern = _pattern(text)
            types_by_pattern[pattern] = _one_of(f"the type for {text!r}", kind, WRITABLE_TYPES).upper()
        options = cls(
            mix=checked_mix,
            tensor_types=types_by_pattern,
            overrides=_mapping("override_kv", overrides),
            imatrix=None if imatrix is None else user_path(imatrix),
            shard_size=None if shard_size is None else _byte_count("the shard size", shard_size),
        )
        kinds = {MIXES[options.mix or "f32"][0], *options.tensor_types.values()}
        if not to_gguf and (options.imatrix or not kinds <= set(DENSE_TYPES)):
            raise InvalidArgument("a folder holds only f32, f16 or bf16. To quantize, end the destination in .gguf")
        return options

    @classmethod
    def plain(cls, mix: str | None, overrides: dict[str, Any]) -> "WriteOptions":
        return cls(mix, {}, overrides, None, None)

    def calibrated(self, to_gguf: bool, has_text: bool, size: object) -> "WriteOptions":
        """With the options `calibrate` and `size`."""
        if not has_text:
            if size is not None:
                raise InvalidArgument("a size needs a text to measure with: pass --calibrate (in Python, calibrate=)")
            return self
        if not to_gguf:
            raise InvalidArgument("a calibration is for quantizing. End the destination in .gguf")
        if self.imatrix:
            raise InvalidArgument("a calibration measures the importance of each input itself, so leave imatrix out")
        if size is None:
            return replace(self, is_calibrated=True)
        if self.mix:
            raise InvalidArgument("a size chooses each tensor's type, so give either a type or a size")
        return replace(self, is_calibrated=True, mix="q8_0", size=_byte_count("the size", size))

    def published(self, mixes: object, has_text: bool, size: object) -> list["WriteOptions"]:
        """The options of each model in a release: one for each of the mixes, and one for any size."""
        if self.mix or self.imatrix:
            raise InvalidArgument("publish names its own types, and goes with neither type nor imatrix")
        listed = list(mixes) if isinstance(mixes, Iterable) and not isinstance(mixes, str) else [mixes]
        names = [name.strip() for each in listed for name in str(each).split(",")]
        variants = []
        for mix in dict.fromkeys(_one_of("each type to publish", name, MIXES).lower() for name in names):
            variants.append(replace(self, mix=mix, is_calibrated=has_text and MIXES[mix][0] not in DENSE_TYPES))
        if size is not None:
            variants.append(self.calibrated(True, has_text, size))
        if not variants:
            raise InvalidArgument("publish names no type")
        return variants

    def chosen_types(self, matrices: Collection[str]) -> dict[str, str]:
        """The types that `tensor_types` gives to these names. The first pattern that matches counts."""
        chosen: dict[str, str] = {}
        for pattern, kind in self.tensor_types.items():
            names = list(filter(pattern.search, matrices))
            if not names:
                raise InvalidArgument(
                    f"the pattern {pattern.pattern!r} matches no matrix. They have names like "
                    f"{list(matrices)[-1]}, and a dry run lists them"
                )
            chosen = dict.fromkeys(names, kind) | chosen
        return chosen


def _one_of(what: str, value: object, names: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in map(str.lower, names):
        raise InvalidArgument(f"{what} must be one of {', '.join(names).lower()}, not {value!r}")
    return value


def _mapping(option: str, value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise InvalidArgument(f"{option} must be a dict whose keys are text, not {value!r:.80}")
    return dict(value)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise InvalidArgument(f"{text!r} is not a regular expression: {error}") from None


def _byte_count(what: str, size: object) -> int:
    parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if parts:
        number, prefix, is_binary = parts.groups()
        base = 1024 if is_binary else 1000
        exponent = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}[prefix]
        count = int(float(number) * base**exponent)
        if count >= 1000:
            return count
    raise InvalidArgument(f"{what} must be like 500M, 2G or 2GiB, and at least 1,000 bytes, not {size!r}")
