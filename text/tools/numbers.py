"""Numbers within bounds, as terminals of llguidance's Lark.

llguidance's own ranges end at 2**53 and allow no exponent, so a model that wrote 1e-05 would be cut off after the 1.
"""

import math
import sys
from decimal import Decimal

from .schemas import Schema, SchemaError

_WHOLE = "/0|[1-9][0-9]*/"
_FRACTION = r"(\.[0-9]+)?"
_MANTISSA = f"/[1-9]{_FRACTION}/"
_LEAST_EXPONENT = -324  # of a float
_GREATEST_FLOAT = Decimal(repr(sys.float_info.max))


def number_terminal(schema: Schema) -> str:
    """For a schema of the type integer or number. Only its bounds count."""
    is_integer = schema["type"] == "integer"
    bounds = _integer_range(schema) if is_integer else _float_range(schema)
    low = Decimal("-Infinity" if bounds[0] is None else repr(bounds[0]))
    high = Decimal("Infinity" if bounds[1] is None else repr(bounds[1]))
    if low > high:
        raise SchemaError(f"no {schema['type']} lies within its bounds")
    choices = []
    if low <= 0 <= high:
        choices.append('"0"' if is_integer else r"/-?0(\.0+)?/")
    if high > 0:
        choices.append(_positive(low, high, is_integer))
    if low < 0:
        choices.append(f'"-" ({_positive(high.copy_negate(), low.copy_negate(), is_integer)})')
    return " | ".join(choices)


def _finite_bounds(schema: Schema) -> dict[str, float]:
    keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    return {key: schema[key] for key in keywords if key in schema and -math.inf < schema[key] < math.inf}


def _integer_range(schema: Schema) -> tuple[int | None, int | None]:
    """The least and the greatest integer that the bounds allow."""
    bounds = _finite_bounds(schema)
    lows = [math.ceil(bounds["minimum"])] if "minimum" in bounds else []
    highs = [math.floor(bounds["maximum"])] if "maximum" in bounds else []
    if "exclusiveMinimum" in bounds:
        lows.append(math.floor(bounds["exclusiveMinimum"]) + 1)
    if "exclusiveMaximum" in bounds:
        highs.append(math.ceil(bounds["exclusiveMaximum"]) - 1)
    return max(lows, default=None), min(highs, default=None)


def _float_range(schema: Schema) -> tuple[float | None, float | None]:
    """An exclusive bound becomes the next float, so that no number rounds to the bound when it is read."""
    bounds = _finite_bounds(schema)
    lows = [bounds["minimum"]] if "minimum" in bounds else []
    highs = [bounds["maximum"]] if "maximum" in bounds else []
    if "exclusiveMinimum" in bounds:
        lows.append(math.nextafter(bounds["exclusiveMinimum"], math.inf))
    if "exclusiveMaximum" in bounds:
        highs.append(math.nextafter(bounds["exclusiveMaximum"], -math.inf))
    return max(lows, default=None), min(highs, default=None)


def _positive(low: Decimal, high: Decimal, is_integer: bool) -> str:
    """The numbers above zero from `low` to `high`."""
    if is_integer:
        return _between("/[1-9][0-9]*/", low, high)
    plain = rf"/[1-9][0-9]*{_FRACTION}|0\.0*[1-9][0-9]*/"
    # Spelling out a bound such as 5e-324 would take hundreds of digits, and only an exponent gets near it.
    choices = [_between(plain, low if low > Decimal("1e-300") else Decimal(0), high)]
    # With an exponent: the bounds limit the mantissa only at their own powers of ten.
    first = max(low.adjusted(), _LEAST_EXPONENT) if low > 0 else _LEAST_EXPONENT
    high = min(high, _GREATEST_FLOAT)
    last = high.adjusted()
    for exponent in sorted({first, last}):
        least = max(low.scaleb(-exponent), Decimal(1))
        most = min(high.scaleb(-exponent), Decimal(10))
        choices.append(f"({_between(_MANTISSA, least, most)}) {_exponents(exponent, exponent)}")
    if first + 1 < last:
        choices.append(f"{_MANTISSA} {_exponents(first + 1, last - 1)}")
    return " | ".join(choices)


def _exponents(first: int, last: int) -> str:
    choices = []
    if first < 0:
        choices.append(f"/[eE]-0?/ ({_between(_WHOLE, Decimal(max(-last, 1)), Decimal(-first))})")
    if last >= 0:
        choices.append(rf"/[eE]\+?0?/ ({_between(_WHOLE, Decimal(first), Decimal(last))})")
    return f"({' | '.join(choices)})"


def _between(numbers: str, low: Decimal, high: Decimal) -> str:
    """Those of some unsigned numbers without an exponent that lie from `low` to `high`."""
    conditions = [numbers]
    if low > 0:
        conditions.append(f"~/{'|'.join(_below(low))}/")
    if high.is_finite():
        conditions.append(f"/{'|'.join([*_below(high), _equal(high)])}/")
    return " & ".join(conditions)


def _digits(bound: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{bound:f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(bound: Decimal) -> str:
    whole, fraction = _digits(bound)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _below(bound: Decimal) -> list[str]:
    """Regular expressions for the unsigned numbers below the bound: by their length, or by the first lower digit."""
    whole, fraction = _digits(bound)
    lower = [f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"] if len(whole) > 1 else []
    for place, digit in enumerate(whole):
        if digit != "0":
            lower.append(f"{whole[:place]}[0-{int(digit) - 1}][0-9]{{{len(whole) - place - 1}}}{_FRACTION}")
    for place, digit in enumerate(fraction):
        lower.append(rf"{whole}\.{fraction[:place]}" if place else whole)
        if digit != "0":
            lower.append(rf"{whole}\.{fraction[:place]}[0-{int(digit) - 1}][0-9]*")
    return lower
