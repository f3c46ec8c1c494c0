"""A chat template for a model that has none. It is made of ordinary text and the end token, so it needs no new rows."""

_TEMPLATE = """\
{%- for message in messages -%}
  {%- if message['role'] == 'system' -%}
    {{- message['content'] + '\\n\\n' -}}
  {%- elif message['role'] == 'user' -%}
    {{- '### Human:\\n' + message['content'] + '\\n\\n' -}}
  {%- elif message['role'] == 'assistant' -%}
    {{- '### Assistant:\\n' -}}
    {%- generation -%}{{- message['content'] + END -}}{%- endgeneration -%}
    {%- if not loop.last -%}{{- '\\n\\n' -}}{%- endif -%}
  {%- else -%}
    {{- raise_exception('This template knows only the roles system, user and assistant.') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '### Assistant:\\n' -}}{%- endif -%}
"""


def plain_template(starts_with_bos: bool, ends_each_answer: bool = True) -> str:
    """Return the template. Without `ends_each_answer` it writes what ms-swift's "default" does."""
    start = "{{- bos_token -}}\n" if starts_with_bos else ""
    end = "eos_token" if ends_each_answer else "(eos_token if loop.last else '')"
    return start + _TEMPLATE.replace("END", end)
