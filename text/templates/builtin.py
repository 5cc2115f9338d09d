"""The chat templates that have a name, each with the strings that end a reply."""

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

_GEMMA4 = r"""
{%- macro bare(value) -%}
    {%- if value is string -%}<|"|>{{ value }}<|"|>
    {%- elif value is mapping -%}
        { {%- for key, item in value | dictsort -%}
            {{ key }}:{{ bare(item) }}{{ ',' if not loop.last }}
        {%- endfor -%} }
    {%- elif value is sequence -%}
        [ {%- for item in value -%}{{ bare(item) }}{{ ',' if not loop.last }}{%- endfor -%} ]
    {%- else -%}{{ value | tojson }}
    {%- endif -%}
{%- endmacro -%}
{%- macro described(schema) -%}
    { {%- for key, value in (schema if schema is mapping else {}) | dictsort if key in shown and value -%}
        {{ key }}:
        {%- if key == 'items' -%}{{ described(value) }}
        {%- elif key == 'anyOf' -%}
            [ {%- for each in value -%}{{ described(each) }}{{ ',' if not loop.last }}{%- endfor -%} ]
        {%- elif key in ('properties', '$defs') -%}
            { {%- for name, each in value | dictsort -%}
                {{ name }}:{{ described(each) }}{{ ',' if not loop.last }}
            {%- endfor -%} }
        {%- elif key == 'type' -%}{{ bare(value | upper if value is string else value | map('upper') | list) }}
        {%- else -%}{{ bare(value) }}
        {%- endif -%}{{ ',' if not loop.last }}
    {%- endfor -%} }
{%- endmacro -%}
{%- set shown = '$defs $ref anyOf description enum items nullable properties required type'.split() -%}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else none -%}
{{- bos_token -}}
{%- if system is not none or tools or enable_thinking -%}
    {{- '<|turn>system\n' + ('<|think|>\n' if enable_thinking else '') + (system or '') -}}
    {%- for tool in (tools or []) | map(attribute='function') -%}
        <|tool>declaration:{{ tool.name }}{description:{{ bare(tool.description or '') }},parameters:
        {{- described(tool.parameters) }}}<tool|>
    {%- endfor -%}
    {{- '<turn|>\n' -}}
{%- endif -%}
{%- set turns = messages if system is none else messages[1:] -%}
{%- set state = namespace(asked=-1, calls=[], done=0, name='', in_reply=false) -%}
{%- for turn in turns if turn.role == 'user' -%}{%- set state.asked = loop.length -%}{%- endfor -%}
{%- for turn in turns -%}
    {%- if turn.role == 'tool' -%}
        {%- set state.name = turn.name or (state.calls[state.done].function.name if state.calls[state.done:]) -%}
        {%- for call in state.calls if call.id and call.id == turn.tool_call_id -%}
            {%- set state.name = call.function.name -%}
        {%- endfor -%}
        {%- set state.done = state.done + 1 -%}
        <|tool_response>response:{{ state.name or 'unknown' }}
        {{- bare({'value': turn.content}) }}<tool_response|>
    {%- else -%}
        {%- set is_reply = turn.role == 'assistant' -%}
        {{- '<turn|>\n' if state.in_reply and not is_reply -}}
        {{- '<|turn>' + ('model' if is_reply else turn.role) + '\n' if not (state.in_reply and is_reply) -}}
        {%- set state.asked = state.asked - (1 if turn.role == 'user' else 0) -%}
        {%- set state.calls = turn.tool_calls or [] -%}
        {%- set state.done = 0 -%}
        {%- set state.in_reply = state.calls != [] -%}
        {%- set thought = turn.reasoning_content or turn.reasoning -%}
        {{- '<|channel>thought\n' ~ thought ~ '\n<channel|>' if thought and state.calls and state.asked < 1 -}}
        {{- turn.content | trim -}}
        {%- for call in state.calls -%}
            <|tool_call>call:{{ call.function.name }}{{ bare(call.function.arguments) }}<tool_call|>
        {%- endfor -%}
        {{- '<turn|>\n' if not state.calls else '<|tool_response>' if loop.last -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not state.in_reply -%}
    {{- '<|turn>model\n' + ('' if enable_thinking else NO_THOUGHT) -}}
{%- endif -%}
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
    "gemma4": (_GEMMA4.replace("NO_THOUGHT", "''"), ("<turn|>",)),
    "gemma4-large": (_GEMMA4.replace("NO_THOUGHT", r"'<|channel>thought\n<channel|>'"), ("<turn|>",)),
}
