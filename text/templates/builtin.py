"""The built-in chat templates by name, each with the strings that end a reply."""

from .gemma4 import GEMMA4, GEMMA4_LARGE

_GEMMA = r"""
{{- bos_token -}}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{%- set turns = messages[1:] if system else messages -%}
{%- for turn in turns or raise_exception('a system message needs a user message after it') -%}
    {%- if turn.role != loop.cycle('user', 'assistant') -%}
        {{- raise_exception('roles must alternate: user, assistant, user, ...') -}}
    {%- endif -%}
    {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' -}}
    {{- (system if loop.first else '') + turn.content | trim + '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt -}}
"""

_CHATML = r"""
{%- for turn in messages -%}
    {{- '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""

_RWKV_WORLD = r"""
{%- for turn in messages -%}
    {%- if turn.role not in ('system', 'user', 'assistant') -%}
        {{- raise_exception('the roles are system, user and assistant, not ' + turn.role) -}}
    {%- endif -%}
    {{- turn.role | capitalize + ': ' + turn.content | trim + '\n\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt and messages[-1].role == 'user' -}}
"""

BUILTIN_TEMPLATES: dict[str, tuple[str, tuple[str, ...]]] = {
    "gemma": (_GEMMA, ("<end_of_turn>",)),
    "chatml": (_CHATML, ("<|im_end|>",)),
    "rwkv-world": (_RWKV_WORLD, ("\n\n",)),
    "gemma4": (GEMMA4, ("<turn|>",)),
    "gemma4-large": (GEMMA4_LARGE, ("<turn|>",)),
}
