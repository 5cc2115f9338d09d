"""The string formats that JSON Schema and pydantic define, as regular expressions.

The others, such as path and password, say what a string is for, and allow any text.
"""

_HEX = "[0-9a-fA-F]"

_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
# pydantic gives times with and without a zone the same format.
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_MINUTE})?"


def _some_of(*parts: str) -> str:
    """At least one of the parts, in their order."""
    from_each = [part + "".join(f"({later})?" for later in parts[i + 1 :]) for i, part in enumerate(parts)]
    return f"({'|'.join(from_each)})"


_CLOCK_SPAN = "T" + _some_of("[0-9]+H", "[0-9]+M", r"[0-9]+(\.[0-9]+)?S")
_DURATION = f"-?P({_some_of('[0-9]+Y', '[0-9]+M', '[0-9]+D')}({_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, of which `::` may replace a run, and an IPv4 address the last two."""
    forms = [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{6}}{_IPV4}"]
    for before in range(8):
        head = ":".join([_GROUP] * before)
        room = 7 - before
        forms.append(f"{head}::({_GROUP}(:{_GROUP}){{0,{room - 1}}})?" if room else f"{head}::")
        if room >= 2:
            forms.append(f"{head}::({_GROUP}:){{0,{room - 2}}}{_IPV4}")
    return f"({'|'.join(forms)})"


_IPV6 = _ipv6()
_IPV4_BLOCK = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_IPV6_BLOCK = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})+"
_URI_CHARACTER = rf"([a-zA-Z0-9._~:/?#@!$&'()*+,;=\[\]-]|%{_HEX}{{2}}|[^\x00-\xa0])"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_CHARACTER}*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "name-email": f"{_EMAIL}|[^<>]+ <{_EMAIL}>",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "uri": _URI,
    "multi-host-uri": _URI,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_BLOCK),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_BLOCK),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_BLOCK}|{_IPV6_BLOCK}"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[a-zA-Z0-9+/]"),
    "base64url": _base64("[a-zA-Z0-9_-]"),
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
}
