"""Short chat templates in the shapes of published families, written for these tests."""

import re
from dataclasses import dataclass, replace

JSON = "{{ c.function.arguments | tojson }}"
OBJECT = "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
NAME = "{{ c.function.name }}"
THOUGHT = "{{ m.reasoning_content }}"
_AS_JSON = "{{ v if v is string else v | tojson }}"
_AS_PYTHON = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"


def tokens_in(template):
    """Returns the texts that a published tokenizer has as tokens."""
    forms = (
        r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|｜DSML｜|\]<\]minimax\[>\[|\[/?[A-Z_]+\]|"
        r"</?[\w:]*(?:think|tool_call|arg_key|arg_value)>"
    )
    return sorted(set(re.findall(forms, template)))


def each(argument):
    return f"{{% for k, v in c.function.arguments | items %}}{argument}{{% endfor %}}"


@dataclass(frozen=True)
class Family:
    """Its template demands tools, and a call before each result, as some published ones do."""

    format: str
    call: str
    between: str = ""
    around: tuple[str, str] = ("", "")
    thought: str = f"<think>{THOUGHT}</think>"
    opened: str = ""
    """The start of `thought` that the prompt has."""
    answer: str = ""
    ends: tuple[str, str] = ("<|im_end|>", "<|im_end|>")
    """After calls, and after an answer."""
    parser: str | None = None
    """SGLang's name for the format."""
    tag: str | None = None
    """xgrammar's name for it."""
    macros: str = ""
    skipped: str = ""
    """What stands in place of `thought` if there is none."""

    @property
    def template(self):
        calls = "m.tool_calls" + "[:1]" * (self.between is None)
        text = self.macros + (
            "{% for t in tools %}{{ t.function.name }} {% endfor %}{% for m in messages %}"
            "{% if m.role == 'assistant' %}<|im_start|>assistant"
            f"{{% if m.reasoning_content %}}{self.thought}"
            f"{{% else %}}{self.skipped}{{% endif %}}"
            f"{{% if m.tool_calls %}}{self.around[0]}{{% for c in {calls} %}}{self.call}"
            f"{{% if not loop.last %}}{self.between}{{% endif %}}{{% endfor %}}"
            f"{self.around[1]}{self.ends[0]}"
            f"{{% else %}}{self.answer}{{{{ m.content }}}}{self.ends[1]}{{% endif %}}"
            "{% elif m.role == 'tool' %}"
            "{{ raise_exception('no call') if loop.previtem.role != 'tool' "
            "and not loop.previtem.tool_calls }}"
            "<|im_start|>tool {{ m.tool_call_id }} {{ m.content }}<|im_end|>"
            "{% else %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
            f"{{% if add_generation_prompt %}}<|im_start|>assistant{self.opened}{{% endif %}}"
        )
        return text.replace("\n", "{{ '\\n' }}")  # which Jinja would trim after a tag

    @property
    def markers(self):
        """The texts that a published tokenizer has as tokens."""
        return tokens_in(self.template)


_QWEN_CODER = Family(
    "qwen3-coder",
    f"<tool_call>\n<function={NAME}>\n"
    + each(f"<parameter={{{{ k }}}}>\n{_AS_PYTHON}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\n",
    thought=f"<think>\n{THOUGHT}\n</think>\n\n",
    opened="<think>\n",
    parser="qwen3_coder",
)
_GLM_ARGUMENT = f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_AS_JSON}</arg_value>\n"
_GLM_CALL = f"<tool_call>{NAME}\n{each(_GLM_ARGUMENT)}</tool_call>"
_GLM_ENDS = ("<|observation|>", "<|user|>")
_MISTRAL = Family("mistral", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", thought=f"[THINK]{THOUGHT}[/THINK]")
_MINIMAX = "]<]minimax[>["
_NESTED = (
    f"{{% macro tag(k, v) %}}{_MINIMAX}<{{{{ k }}}}>"
    "{% if v is mapping %}{% for key, x in v | items %}{{ tag(key, x) }}{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for x in v %}{{ tag('item', x) }}{% endfor %}"
    f"{{% else %}}{_AS_JSON}{{% endif %}}{_MINIMAX}</{{{{ k }}}}>{{% endmacro %}}"
)
_MARKED = (
    '{% macro marked(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ marked(x) }}"
    "{% endfor %}}{% elif v is iterable %}[{% for x in v %}{{ ',' if not loop.first }}"
    "{{ marked(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _in_python(value):
    argument = "{{ ', ' if not loop.first }}{{ k }}=" + value
    return f"{NAME}({each(argument)})"


def _dsml(name, block, tag, parser):
    argument = f'\n<{tag}parameter name="{{{{ k }}}}" string="{{{{ v is string | tojson }}}}">'
    arguments = each(f"{argument}{_AS_JSON}</{tag}parameter>")
    return Family(
        f"deepseek-{name}",
        f'<{tag}invoke name="{NAME}">{arguments}\n</{tag}invoke>',
        "\n",
        (f"\n\n<{tag}{block}>\n", f"\n</{tag}{block}>"),
        opened="<think>",
        parser=parser,
        tag=f"deepseek_{name.replace('.', '_')}",
    )


FAMILIES = {
    "deepseek-v3.2": _dsml("v3.2", "function_calls", "｜DSML｜", "deepseekv32"),
    "deepseek-v4": _dsml("v4", "tool_calls", "｜DSML｜", "deepseekv4"),
    "deepseek-v4.1": _dsml("v4.1", "calls", "｜DSML｜ ", "deepseekv41"),
    "gemma-4": Family(
        "gemma-4",
        f"<|tool_call>call:{NAME}{{{{ marked(c.function.arguments) }}}}<tool_call|>",
        thought=f"<|channel>thought\n{THOUGHT}\n<channel|>",
        ends=("<|tool_response>", "<turn|>"),
        parser="gemma4",
        macros=_MARKED,
    ),
    "kimi-k3": Family(
        "kimi-k3",
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + each(
            '<|open|>argument key="{{ k }}" type="{{ "string" if v is string else "object" if v is '
            'mapping else "array" if v is iterable else "null" if v is none else "boolean" if v is '
            f'boolean else "number" }}}}"<|sep|>{_AS_JSON}<|close|>argument<|sep|>'
        )
        + "<|close|>call<|sep|>",
        around=(
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        thought=f"<|open|>think<|sep|>{THOUGHT}<|close|>think<|sep|><|open|>response<|sep|>",
        opened="<|open|>think<|sep|>",
        parser="kimi_k3",
        tag="kimi_k3",
    ),
    "minimax-m3": Family(
        "minimax-m3",
        f'{_MINIMAX}<invoke name="{NAME}">{each("{{ tag(k, v) }}")}{_MINIMAX}</invoke>\n',
        around=(f"{_MINIMAX}<tool_call>\n", f"{_MINIMAX}</tool_call>"),
        thought=f"<mm:think>{THOUGHT}</mm:think>",
        parser="minimax-m3",
        tag="minimax_m3",
        macros=_NESTED,
        skipped="</mm:think>",
    ),
    "olmo-3": Family(
        "olmo-3", _in_python("{{ v | tojson }}"), "\n", ("<function_calls>", "</function_calls>")
    ),
    "lfm2.5": Family(
        "lfm2",
        _in_python("{{ '%r' % (v,) }}"),
        ", ",
        ("<|tool_call_start|>[", "]<|tool_call_end|>"),
        parser="lfm2",
    ),
    "minicpm-5": Family(
        "minicpm-5",
        f'<function name="{NAME}">'
        + each(
            '<param name="{{ k }}">'
            "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</param>"
        )
        + "</function>",
        "\n",
        parser="minicpm5",
    ),
    "muse": Family(
        "muse",
        f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n'
        + each(f'<atem:parameter name="{{{{ k }}}}">{_AS_JSON}</atem:parameter>\n')
        + "</atem:invoke>\n</atem:function_calls>",
        "<|eom|><|start|>assistant",
        thought=f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant",
        answer=" to=user<|message|>",
        parser="muse",
    ),
    "qwen3": Family(
        "hermes",
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        "\n",
        thought=_QWEN_CODER.thought,
        parser="qwen",
    ),
    "qwen3.5": _QWEN_CODER,
    "qwen3-coder-python": replace(
        _QWEN_CODER,
        format="qwen3-coder-python",
        call=_QWEN_CODER.call.replace(_AS_PYTHON, "{{ v }}"),
    ),
    "nemotron-3": replace(_QWEN_CODER, around=("", "\n"), thought=_QWEN_CODER.thought[:-1]),
    "nemotron-2": Family("nemotron", OBJECT, ", ", ("<TOOLCALL>[", "]</TOOLCALL>\n")),
    "glm-4.5": Family(
        "glm-4.5",
        _GLM_CALL,
        "\n",
        thought=f"\n<think>{THOUGHT}</think>\n",
        ends=_GLM_ENDS,
        parser="glm",
    ),
    "glm-4.7": Family(
        "glm-4.7", _GLM_CALL.replace("\n", ""), opened="<think>", ends=_GLM_ENDS, parser="glm47"
    ),
    "deepseek-v3.1": Family(
        "deepseek-v3.1",
        f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
        around=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        opened="<think>",
        parser="deepseekv31",
    ),
    "kimi-k2": Family(
        "kimi-k2",
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        parser="kimi_k2",
    ),
    "gpt-oss": Family(
        "gpt-oss",
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}",
        None,
        thought=f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        ends=("<|call|>", "<|return|>"),
    ),
    "mistral": _MISTRAL,
    "mistral-3.2": replace(_MISTRAL, call=f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}"),
    "mistral-nemo": Family(
        "mistral-list",
        "{{ {'name': c.function.name, 'arguments': c.function.arguments, 'id': c.id} | tojson }}",
        ", ",
        ("[TOOL_CALLS][", "]"),
    ),
    "minimax-m2": Family(
        "minimax-m2",
        f'<invoke name="{NAME}">\n'
        + each(f'<parameter name="{{{{ k }}}}">{_AS_JSON}</parameter>\n')
        + "</invoke>",
        "\n",
        ("\n<minimax:tool_call>\n", "\n</minimax:tool_call>"),
        _QWEN_CODER.thought,
        "<think>\n",
        parser="minimax-m2",
    ),
    "seed-oss": Family(
        "seed-oss",
        f"<seed:tool_call>\n<function={NAME}>\n"
        + each("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        "\n",
        thought=f"<seed:think>{THOUGHT}</seed:think>\n",
    ),
    "granite-3": Family("granite-3", OBJECT, ", ", ("<|tool_call|>[", "]")),
    "llama3": Family("llama3", OBJECT.replace("'arguments'", "'parameters'"), None),
}
