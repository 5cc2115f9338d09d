"""`Provenance`: a model's licence and origin, which every conversion passes on."""

import re
from dataclasses import dataclass, field

# The files with a licence's terms. Names come from untrusted GGUF keys too, so none can be a path.
NOTICE_NAME = re.compile(r"(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([-_][\w-]{1,40})?(\.md|\.txt)?", re.IGNORECASE)
MAX_NOTICE_BYTES = 1_000_000
HUB_URL = "https://huggingface.co/"


@dataclass(frozen=True)
class Provenance:
    license: str = ""  # an identifier such as "gemma" or "apache-2.0"
    license_name: str = ""
    license_link: str = ""
    base_models: tuple[str, ...] = ()  # that it was trained from; as OWNER/NAME, where the owner is known
    source_url: str = ""  # of the repository that it was first converted from
    notices: dict[str, str] = field(default_factory=dict)  # their text, by file name
