"""Flags that are given twice. argparse keeps the last value and drops the others without a word."""

import argparse
from collections.abc import Sequence
from typing import Any

_GIVEN = "_given_flags"  # the namespace's record of the flags so far: by destination, the spelling and the value


class Parser(argparse.ArgumentParser):
    """A flag that takes one value refuses a second, different one."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Store)


class _Store(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        value = self.const if self.nargs == 0 else values
        _set_once(self, namespace, value, flag)


class Switch(argparse.BooleanOptionalAction):
    """--name or --no-name, but not both."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        _set_once(self, namespace, not str(flag).startswith("--no-"), flag)


class Pairs(argparse.Action):
    """Collects (key, value) pairs, one or a list from each use of the flag. A key cannot have two values."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        pairs = dict(getattr(namespace, self.dest) or [])
        given: Sequence[tuple[object, object]] = values if isinstance(values, list) else [values]
        for key, value in given:
            if pairs.setdefault(key, value) != value:
                raise argparse.ArgumentError(self, f"{key} is given two values, {pairs[key]} and {value}")
        setattr(namespace, self.dest, list(pairs.items()))


def _set_once(action: argparse.Action, namespace: argparse.Namespace, value: object, flag: str | None) -> None:
    given = vars(namespace).setdefault(_GIVEN, {})
    first_flag, first_value = given.setdefault(action.dest, (flag, value))
    if first_value is not value and first_value != value:
        if first_flag not in action.option_strings or isinstance(action, Switch):
            raise argparse.ArgumentError(None, f"{flag} cannot go with {first_flag}")
        advice = "a command runs one model, so run it once for each" if action.dest == "model" else "give it once"
        raise argparse.ArgumentError(action, f"given twice with different values; {advice}")
    setattr(namespace, action.dest, value)
