"""Writes a Modelfile, with which `ollama create` imports a GGUF."""

import json
import re

from ...errors import ChatTemplateError
from ...text import ChatTemplate, Tokenizer
from ...text.messages import Message
from ..checkpoint import Checkpoint

_PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # the others have our names
_USUAL_PARAMETERS = {"repetition_penalty": 1}  # where Ollama's own default would change the text
_TEXT = "Probe"
_GO_TEMPLATE = """{{- range $i, $message := .Messages }}
{{- if eq $message.Role "system" }}
    {{- if eq $i 0 }}{{ %(before_system)s }}{{ end }}{{ $message.Content }}{{ %(after_system)s }}
{{- else if eq $message.Role "assistant" }}
    {{- $message.Content }}{{ %(after_reply)s }}
{{- else }}
    {{- if eq $i 0 }}{{ %(opening)s }}{{ end }}{{ $message.Content }}
    {{- if eq (len (slice $.Messages $i)) 1 }}{{ %(ending)s }}{{ else }}{{ %(after_user)s }}{{ end }}
{{- end }}
{{- end }}"""


def modelfile(file_name: str, checkpoint: Checkpoint) -> str:
    lines = [f"FROM ./{file_name}"]
    tokenizer = checkpoint.tokenizer
    if tokenizer:
        template = checkpoint.chat_template and _go_template(checkpoint.chat_template, tokenizer)
        if template:
            lines.append(f'TEMPLATE """{template}"""')
        stops = sorted(map(tokenizer.piece, tokenizer.stop_ids))
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)]
    for name, value in (_USUAL_PARAMETERS | checkpoint.sampling).items():
        lines.append(f"PARAMETER {_PARAMETERS.get(name, name)} {value:g}")
    for terms in checkpoint.provenance.notices.values():
        quoted = re.sub('"{3,}', "''", terms)  # a Modelfile has no escapes
        lines.append(f'LICENSE """{quoted}\n"""')
    return "\n".join(lines) + "\n"


def _go_template(template: ChatTemplate, tokenizer: Tokenizer) -> str | None:
    """Learnt from what the Jinja template writes between the messages of plain chats. None if that has no pattern."""
    bos = tokenizer.piece(tokenizer.bos_id) if tokenizer.bos_id is not None else ""
    eos = tokenizer.piece(tokenizer.eos_id) if tokenizer.eos_id is not None else ""

    def between(*roles: str) -> list[str]:
        messages: list[Message] = [{"role": role, "content": _TEXT} for role in roles]
        text = template.render(messages, bos, eos)
        return text.removeprefix(bos if tokenizer.adds_bos else "").split(_TEXT)  # Ollama adds that itself

    try:
        opening, after_user, after_reply, ending = between("user", "assistant", "user")
    except (ChatTemplateError, ValueError):
        return None
    try:
        before_system, after_system, _ = between("system", "user")
    except (ChatTemplateError, ValueError):  # it takes no system message, so that joins the user's first
        before_system, after_system = opening, "\n\n"
    texts = {"opening": opening, "after_user": after_user, "after_reply": after_reply, "ending": ending}
    texts |= {"before_system": before_system, "after_system": after_system}
    return _GO_TEMPLATE % {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
