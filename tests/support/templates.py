"""Short chat templates in the shapes of published families, written for these tests."""

import re
from dataclasses import dataclass, replace

JSON = "{{ c.function.arguments | tojson }}"
OBJECT = "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
NAME = "{{ c.function.name }}"
THOUGHT = "{{ m.reasoning_content }}"
_AS_JSON = "{{ v if v is string else v | tojson }}"
_AS_PYTHON = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"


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

    @property
    def template(self):
        calls = "m.tool_calls" + "[:1]" * (self.between is None)
        text = (
            "{% for t in tools %}{{ t.function.name }} {% endfor %}{% for m in messages %}"
            "{% if m.role == 'assistant' %}<|im_start|>assistant"
            f"{{% if m.reasoning_content %}}{self.thought}{{% endif %}}"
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
        forms = (
            r"<\|\w+\|>|<｜[^｜]+｜>|</?[\w:]*(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]+\]"
        )
        return sorted(set(re.findall(forms, self.template)))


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
FAMILIES = {
    "qwen3": Family(
        "hermes",
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        "\n",
        thought=_QWEN_CODER.thought,
        parser="qwen",
    ),
    "qwen3.5": _QWEN_CODER,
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
