import asyncio
import sys
import threading
from typing import Annotated
from urllib.parse import quote

import pytest
from pydantic import AfterValidator, Field

from rollout import TaskError, ToolCall
from rollout.tools.tool import Tool, make_tools, tools_for_prompt
from tests.support.task import add


async def divide(a: float, b: float = 2) -> dict:
    """Divide."""
    return {"quotient": a / b}


def call(function, **arguments):
    return asyncio.run(Tool.of(function).call(arguments, timeout_s=0.5, max_chars=100))


def test_the_schema_comes_from_the_signature():
    function = Tool.of(divide).definition["function"]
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


def test_a_tool_that_hangs_times_out_and_holds_nothing_up():
    release = threading.Event()

    def blocking() -> None:
        """Wait."""
        release.wait()

    async def waiting() -> None:
        """Wait."""
        await asyncio.Event().wait()

    for tool in (blocking, waiting):
        assert call(tool).result == "Error: no result after 0.5 s"
    release.set()


def test_blocking_tools_run_side_by_side():
    both = threading.Barrier(2)

    def meet() -> int:
        """Wait for the other call."""
        return both.wait()

    async def twice():
        return await asyncio.gather(*(Tool.of(meet).call({}, 30, 100) for _ in range(2)))

    assert {made.result for made in asyncio.run(twice())} == {"0", "1"}


def test_output_is_capped_and_always_text():
    def echo(text: str) -> str:
        """Echo."""
        return text + "\ud83d"

    assert call(echo, text="z" * 129).result == "z" * 100 + "\n[30 more characters were cut]"
    assert call(echo, text="é").result == "é?"


def test_a_tool_cannot_end_the_rollout():
    def leave() -> None:
        """Exit."""
        sys.exit(3)

    async def leave_the_loop() -> None:
        """Exit."""
        sys.exit(3)

    assert call(leave).result == call(leave_the_loop).result == "Error: SystemExit(3)"


def test_a_tools_own_cancellation_is_its_error_and_the_rollouts_is_not():
    async def stranded() -> None:
        """Wait for a job that was called off."""
        job = asyncio.Future()
        job.cancel()
        await job

    async def interrupted() -> None:
        """Be cancelled from outside."""
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    assert call(stranded).result == "Error: CancelledError()"
    with pytest.raises(asyncio.CancelledError):
        call(interrupted)


def test_a_prompts_definition_is_checked_as_well_as_the_signature():
    parameters = {"type": "object", "properties": {"a": {"maximum": 2}}}
    definition = {"type": "function", "function": {"name": "add", "parameters": parameters}}
    tool = tools_for_prompt(make_tools([add]), [definition])["add"]
    made = [asyncio.run(tool.call({"a": a, "b": 1}, 30, 100)) for a in (2, 3, -1)]
    assert [one.valid for one in made] == [True, False, False]
    assert (made[0].result, made[1].result) == (
        "3",
        "Error: $.a: 3 is greater than the maximum of 2",
    )


RESERVED = """model_config model_fields model_dump model_post_init _hidden __base__ __config__ _
    __doc__ __class__ schema json copy dict self cls Config keys root register"""


# Garbage that earlier tests left may be collected at any time, with warnings of its own.
@pytest.mark.filterwarnings("error", "default::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", RESERVED.split())
def test_an_argument_may_have_a_name_that_pydantic_keeps(name):
    scope = {"Field": Field}
    exec(
        f"def pick({name}: int = Field(ge=1), other: int = 2):\n 'Picks.'\n return {name}, other",
        scope,
    )
    tool = Tool.of(scope["pick"])
    assert list(tool.parameters["properties"]) == [name, "other"]
    assert tool.parameters["required"] == [name]
    assert "argument" not in str(tool.parameters).lower()
    assert asyncio.run(tool.call({name: "7"}, 5, 100)).result == "[7, 2]"
    assert asyncio.run(tool.call({name: 0}, 5, 100)).result.startswith(f"Error: {name}: ")


def test_any_error_of_a_validator_is_the_result():
    def look_up(city: Annotated[str, AfterValidator(lambda city: {}[city])]):
        """Looks up."""

    call = asyncio.run(Tool.of(look_up).call({"city": "Ur"}, 5, 100))
    assert (call.result, call.valid, call.failed) == ("Error: 'Ur'", False, True)


@pytest.mark.parametrize("fails", [False, True])
def test_a_result_holds_no_key_nor_part_of_one(monkeypatch, fails):
    monkeypatch.setenv("SEARCH_KEY", key := "made0up/key")

    def search():
        """Searches."""
        if fails:
            raise OSError(f"{quote(key, safe='')} is wrong")
        return {"k": key}

    result = asyncio.run(Tool.of(search).call({}, 5, 12)).result
    assert result.startswith("Error: HIDDEN\n[" if fails else '{"k": "HIDDEN\n[')
