"""A licence and an origin as GGUF's general keys."""

from ..fields import Fields
from ..provenance import HUB_URL, NOTICE_NAME, Provenance

_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
    "source_url": "general.source.repo_url",
}
_NOTICE = "general.license.text."  # our own key, which goes on with a file's name
_BASE = "general.base_model."


def gguf_provenance(fields: Fields) -> Provenance:
    """It never keeps a model from loading, so it passes over keys of the wrong type."""
    texts = {key: value for key, value in fields.values.items() if isinstance(value, str)}
    base_models: list[str] = []
    while name := _base_model(texts, f"{_BASE}{len(base_models)}."):
        base_models.append(name)
    notices = {key.removeprefix(_NOTICE): text for key, text in texts.items() if key.startswith(_NOTICE)}
    return Provenance(
        **{name: texts.get(key, "") for name, key in _KEYS.items()},
        base_models=tuple(base_models),
        notices={name: text for name, text in notices.items() if NOTICE_NAME.fullmatch(name)},
    )


def provenance_keys(provenance: Provenance) -> dict[str, str | int]:
    keys: dict[str, str | int] = {key: getattr(provenance, name) for name, key in _KEYS.items()}
    keys[f"{_BASE}count"] = len(provenance.base_models)
    for index, model in enumerate(provenance.base_models):
        owner, _, name = model.rpartition("/")
        keys[f"{_BASE}{index}.name"] = name
        if owner and "/" not in owner:
            keys[f"{_BASE}{index}.organization"] = owner
            keys[f"{_BASE}{index}.repo_url"] = HUB_URL + model
    keys |= {_NOTICE + name: text for name, text in provenance.notices.items()}
    return {key: value for key, value in keys.items() if value}


def _base_model(texts: dict[str, str], prefix: str) -> str:
    """llama.cpp rewrites the name as a title, so only the address has the real one."""
    url = texts.get(f"{prefix}repo_url", "")
    return url.removeprefix(HUB_URL) if url.startswith(HUB_URL) else texts.get(f"{prefix}name", "")
