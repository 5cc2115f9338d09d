"""A policy from its text form, such as "snapkv:256" or "h2o:256,recent=64"."""

import inspect
import re

from ...errors import InvalidArgument
from .policy import CachePolicy, check_policy
from .published import H2O, SnapKV, StreamingLLM

_BY_NAME: dict[str, type[CachePolicy]] = {"snapkv": SnapKV, "h2o": H2O, "streamingllm": StreamingLLM}
_SHORT_NAMES = {"streaming": "streamingllm"}
_FORM = re.compile(r"([\w-]+):(-?\d{1,18})((?:,\w+=-?\d{1,18})*)", re.ASCII)


def as_policy(given: object) -> CachePolicy:
    if not isinstance(given, str):
        return check_policy(given)
    match = _FORM.fullmatch(given.lower().replace(" ", ""))
    if match is None:
        raise InvalidArgument(
            f"a cache policy is NAME:BUDGET, such as snapkv:256 or h2o:256,recent=64, not {given!r:.80}"
        )
    name, budget, rest = match.groups()
    name = re.sub("[-_]", "", name)
    policy = _BY_NAME.get(_SHORT_NAMES.get(name, name))
    if policy is None:
        raise InvalidArgument(f"there is no cache policy {name!r:.80}; the policies are {', '.join(_BY_NAME)}")

    known = [setting for setting in inspect.signature(policy).parameters if setting != "budget"]
    settings: dict[str, int] = {}
    for setting, value in re.findall(r",(\w+)=([^,]+)", rest):
        if setting not in known:
            raise InvalidArgument(f"{name} has no setting {setting!r:.80}; it has {', '.join(known)}")
        if setting in settings:
            raise InvalidArgument(f"the cache policy gives {setting} twice")
        settings[setting] = int(value)
    return policy(int(budget), **settings)
