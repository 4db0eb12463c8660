import asyncio
from typing import Annotated

import pytest
from pydantic import Field

from rollout import TaskError, ToolCall
from rollout.hermes import parse_calls
from rollout.tools import Tool, make_tools
from tests.support.task import add


async def divide(a: float, b: float = 2) -> dict:
    """Divide."""
    return {"quotient": a / b}


def call(function, **arguments):
    return asyncio.run(Tool(function).call(arguments))


def test_the_schema_comes_from_the_signature():
    function = Tool(divide).definition["function"]
    assert (function["name"], function["description"]) == ("divide", "Divide.")
    assert function["parameters"]["required"] == ["a"]
    assert function["parameters"]["properties"]["b"]["type"] == "number"


def test_plain_and_async_tools_return_text():
    assert call(add, a=3, b=4) == ToolCall("add", {"a": 3, "b": 4}, "7", valid=True)
    assert call(divide, a=3).result == '{"quotient": 1.5}'


def test_errors_go_back_to_the_model():
    raised, invalid = call(divide, a=1, b=0), call(add, a=10, b=1)
    assert (raised.valid, "division by zero" in raised.result) == (True, True)
    assert (invalid.valid, invalid.result[:9]) == (False, "Error: a:")


def undocumented(a: int):
    return a


def untyped(a):
    """Echo."""


def lookahead(text: Annotated[str, Field(pattern="^(?=a).*$")]):
    """Echo."""


def opaque(loop: asyncio.Lock):
    """Echo."""


@pytest.mark.parametrize(
    ("functions", "reason"),
    [
        ([undocumented], "docstring"),
        ([untyped], "make `a` a typed"),
        ([opaque], "JSON argument types"),
        ([lookahead], "plain patterns"),
        ([add, add], "Two tools"),
    ],
)
def test_an_unusable_tool_is_refused(functions, reason):
    with pytest.raises(TaskError, match=reason):
        make_tools(functions)


def test_calls_are_parsed_even_when_an_argument_spells_the_markers():
    whole = '<tool_call>\n{"name": "f", "arguments": ["<tool_call></tool_call>"]}\n</tool_call>'
    expected = ("f", ["<tool_call></tool_call>"])
    assert parse_calls(f"So {whole} and {whole[:20]}") == [expected, None]
