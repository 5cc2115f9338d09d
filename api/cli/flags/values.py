"""From the text of a flag to its value."""

import argparse
import json
import re


def medium(kind: str, path: str) -> dict[str, object]:
    return {"type": kind, kind: path}


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def numbers(text: str) -> list[int]:
    """Such as 3,5,20-24."""
    numbers: list[int] = []
    for item in text.split(","):
        span = re.fullmatch(r"(\d{1,9})|(\d{1,4})-(\d{1,4})", item.strip())
        if not span or (span[2] and int(span[2]) > int(span[3])):
            raise argparse.ArgumentTypeError(f"{item!r} is neither a whole number nor a range like 20-24")
        first = int(span[1] or span[2])
        last = int(span[1] or span[3])
        numbers += range(first, last + 1)
    return numbers


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def token_and_bias(text: str) -> list[tuple[object, object]]:
    """Also llama.cpp's ID+BIAS and ID-BIAS, and OpenAI's JSON."""
    if text.lstrip().startswith("{"):
        return [(int(token) if token.isdecimal() else token, bias) for token, bias in json_object(text).items()]
    parts = re.fullmatch(r"(\d+)(?:[=:]|(?=[+-]))([+-]?(?:\d+\.?\d*|\.\d+|inf))", text)
    if not parts:
        raise argparse.ArgumentTypeError(f"{text!r} is not ID=BIAS")
    return [(int(parts[1]), float(parts[2]))]


def json_object(text: str) -> dict[str, object]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def pattern_and_type(text: str) -> tuple[str, str]:
    pattern, _, kind = text.rpartition("=")  # a pattern can have an equals sign of its own
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not REGEX=TYPE")
    return pattern, kind
