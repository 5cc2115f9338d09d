"""Gemma 4's chat template, which gives the prompts of Google's revision of July 2026."""

import hashlib

_SOURCE = r"""
{%- macro bare(value, quotes_keys=false) -%}
    {%- if value is string -%}<|"|>{{ value }}<|"|>
    {%- elif value is mapping -%}
        { {%- for key, item in value | dictsort -%}
            {{ bare(key) if quotes_keys else key }}:{{ bare(item, quotes_keys) }}{{ ',' if not loop.last }}
        {%- endfor -%} }
    {%- elif value is sequence -%}
        [ {%- for item in value -%}{{ bare(item, quotes_keys) }}{{ ',' if not loop.last }}{%- endfor -%} ]
    {%- elif value is none or value is boolean -%}{{ value | tojson }}
    {%- else -%}{{ value }}
    {%- endif -%}
{%- endmacro -%}

{%- macro fields(schemas) -%}
    { {%- for name, schema in schemas | dictsort -%}
        {{ name }}:{{ field(schema) }}{{ ',' if not loop.last }}
    {%- endfor -%} }
{%- endmacro -%}

{%- macro field(schema) -%}
    {%- set kind = schema.type | upper -%}
    {{- '{' -}}
    {%- if schema.description -%}description:{{ bare(schema.description | string) }},{%- endif -%}
    {%- if kind == 'STRING' and schema.enum -%}enum:{{ bare(schema.enum, true) }},{%- endif -%}
    {%- if kind == 'ARRAY' and schema['items'] is mapping and schema['items'] -%}
        items:{{ element(schema['items']) }},
    {%- endif -%}
    {%- if schema.nullable -%}nullable:true,{%- endif -%}
    {%- if kind == 'OBJECT' -%}
        properties:{{ fields(schema.properties or {}) }},
        {%- if schema.required -%}required:{{ bare(schema.required) }},{%- endif -%}
    {%- endif -%}
    type:{{ bare(kind) }}}
{%- endmacro -%}

{%- macro element(schema) -%}
    { {%- for key, value in schema | dictsort if value is not none -%}
        {{ key }}:
        {%- if key == 'properties' -%}{{ fields(value) }}
        {%- elif key == 'type' -%}{{ bare(value | upper if value is string else value | map('upper') | list) }}
        {%- else -%}{{ bare(value, true) }}
        {%- endif -%}{{ ',' if not loop.last }}
    {%- endfor -%} }
{%- endmacro -%}

{%- macro declaration(tool) -%}
    <|tool>declaration:{{ tool.name }}{description:{{ bare(tool.description | string) }}
    {%- if tool.parameters -%}
        ,parameters:{
        {%- if tool.parameters.properties -%}properties:{{ fields(tool.parameters.properties) }},{%- endif -%}
        {%- if tool.parameters.required -%}required:{{ bare(tool.parameters.required) }},{%- endif -%}
        type:<|"|>OBJECT<|"|>}
    {%- endif -%}
    {%- if tool.response is mapping -%}
        ,response:{
        {%- if tool.response.description -%}description:{{ bare(tool.response.description) }},{%- endif -%}
        type:{{ bare(tool.response.type | upper) }}}
    {%- endif -%}
    }<tool|>
{%- endmacro -%}

{%- macro result(name, value) -%}
    <|tool_response>response:{{ name or 'unknown' }}
    {{- bare(value if value is mapping else {'value': value}) }}<tool_response|>
{%- endmacro -%}

{%- macro without_thoughts(text) -%}
    {%- for stretch in text.split('<channel|>') -%}{{ stretch.partition('<|channel>')[0] }}{%- endfor -%}
{%- endmacro -%}

{%- macro said(turn) -%}
    {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}
    {%- for part in parts or [] -%}
        {%- if part.type == 'text' -%}
            {{ (without_thoughts(part.text) if turn.role == 'assistant' else part.text) | trim }}
        {%- elif 'image' in part.type -%}<|image|>
        {%- elif 'audio' in part.type -%}<|audio|>
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}

{%- set has_system = messages[0].role in ('system', 'developer') -%}
{{- bos_token -}}
{%- if has_system or tools or enable_thinking -%}
    {{- '<|turn>system\n' + ('<|think|>\n' if enable_thinking else '') -}}
    {%- if has_system and messages[0].content is string -%}{{ messages[0].content | trim }}
    {%- elif has_system -%}{%- for part in messages[0].content -%}{{ part.text | trim + ' ' }}{%- endfor -%}
    {%- endif -%}
    {%- for tool in tools or [] -%}{{ declaration(tool.function) }}{%- endfor -%}
    {{- '<turn|>\n' -}}
{%- endif -%}

{%- set turns = messages[1:] if has_system else messages -%}
{#- open: what the model's unfinished turn ends in, which is 'words', 'calls' or 'results' -#}
{%- set state = namespace(last_question=-1, calls=[], open=none) -%}
{%- for turn in turns -%}
    {%- if turn.role == 'user' -%}{%- set state.last_question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for turn in turns -%}
    {%- if turn.role == 'tool' -%}
        {%- set call = state.calls | selectattr('id', 'eq', turn.tool_call_id) | first -%}
        {%- set value = turn.content if turn.content is string else turn.content | map(attribute='text') | join -%}
        {{- result(call.function.name if call else turn.name, value) -}}
        {%- set state.open = 'results' -%}
    {%- else -%}
        {%- set is_reply = turn.role == 'assistant' -%}
        {{- '<turn|>\n' if state.open and not is_reply -}}
        {{- '<|turn>' + ('model' if is_reply else turn.role) + '\n' if not (state.open and is_reply) -}}
        {%- set state.calls = turn.tool_calls or [] -%}
        {%- set thought = turn.reasoning or turn.reasoning_content -%}
        {%- if thought and (loop.index0 > state.last_question or (preserve_thinking and state.calls)) -%}
            {{- '<|channel>thought\n' ~ thought ~ '\n<channel|>' -}}
        {%- endif -%}
        {%- set words = said(turn) -%}
        {{- words if not turn.tool_responses -}}
        {%- for call in state.calls -%}
            <|tool_call>call:{{ call.function.name }}{{ bare(call.function.arguments or {}) }}<tool_call|>
        {%- endfor -%}
        {%- if turn.tool_responses -%}
            {%- for each in turn.tool_responses -%}{{ result(each.name, each.response) }}{%- endfor -%}
            {{- words -}}
            {%- set state.open = 'words' if words else 'results' -%}
        {%- elif is_reply -%}
            {%- set state.open = 'calls' if state.calls else 'words' -%}
        {%- else -%}
            {{- '<turn|>\n' -}}
            {%- set state.open = none -%}
        {%- endif -%}
    {%- endif -%}
{%- endfor -%}

{%- if state.open == 'calls' -%}<|tool_response>
{%- elif state.open == 'results' -%}{{ '<|channel>thought\n' if add_generation_prompt and enable_thinking }}
{%- else -%}
    {{- '<turn|>\n' if state.open -}}
    {{- '<|turn>model\n' + ('' if enable_thinking else NO_THOUGHT) if add_generation_prompt -}}
{%- endif -%}
"""

GEMMA4 = _SOURCE.replace("NO_THOUGHT", "''")
GEMMA4_LARGE = _SOURCE.replace("NO_THOUGHT", r"'<|channel>thought\n<channel|>'")

# Google's revisions before July 2026, by their digests. They lose results, hide parameters with names such as "type",
# write null as None, or leave turns open, and many files still carry them.
_SUPERSEDED = {
    "e3db1cf392ffdbcf": GEMMA4,  # E2B-it at 4742fe8
    "e5382b666c56aa73": GEMMA4,  # E2B-it at b446025
    "83b699300040040a": GEMMA4,  # E2B-it at 6b7e72c
    "d0954f04a827f087": GEMMA4,  # E2B-it at 905e84b
    "2fdfa111774ef659": GEMMA4_LARGE,  # 31B-it at 419b2ef
    "b89452aac6fd758e": GEMMA4_LARGE,  # 31B-it at e51e7dc
    "17e640464581ede6": GEMMA4_LARGE,  # 31B-it at 145dc25
    "5ed7271b3529738a": GEMMA4_LARGE,  # 31B-it at fcf2302
}


def is_gemma4(source: str) -> bool:
    return all(marker in source for marker in ("<|turn>", "<|tool_call>", '<|"|>'))


def corrected(source: str) -> str:
    """The built-in template in place of a revision that Google has superseded. Any other template stays as it is."""
    digest = hashlib.sha256("".join(source.split()).encode(errors="replace")).hexdigest()[:16]
    return _SUPERSEDED.get(digest, source)
