"""`Provenance`: a model's licence and origin, which every conversion passes on."""

import re
from dataclasses import dataclass, field, replace

# The files with a licence's terms. Names come from untrusted GGUF keys too, so none can be a path.
NOTICE_NAME = re.compile(
    r"(\w{1,20}[-_])?(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([-_][\w-]{1,40}(\.\d+)?)?(\.md|\.txt|\.rst)?", re.IGNORECASE
)
MAX_NOTICE_BYTES = 1_000_000
HUB_URL = "https://huggingface.co/"


@dataclass(frozen=True)
class Provenance:
    license: str = ""  # an identifier such as "gemma" or "apache-2.0"
    license_name: str = ""
    license_link: str = ""
    base_models: tuple[str, ...] = ()  # that it was trained from; as OWNER/NAME, where the owner is known
    source_url: str = ""  # of the repository that it was converted from
    notices: dict[str, str] = field(default_factory=dict)  # their text, by file name

    def completed(self, other: "Provenance") -> "Provenance":
        """With the other's word wherever this one is silent."""
        return Provenance(**{name: own or getattr(other, name) for name, own in vars(self).items()})

    def from_repository(self, repository: str) -> "Provenance":
        """For a model that is fetched from there. An earlier source becomes one of its ancestors."""
        earlier = self.source_url.removeprefix(HUB_URL)
        is_new = earlier not in ("", repository, *self.base_models)
        ancestors = (*self.base_models, earlier) if is_new else self.base_models
        return replace(self, base_models=ancestors, source_url=HUB_URL + repository)
