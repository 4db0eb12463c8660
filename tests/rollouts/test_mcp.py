import asyncio
import pickle
import subprocess
import sys

import psutil
import pytest

from rollout import TaskError, mcp_tools
from rollout.tools import mcp
from rollout.tools.tool import make_tools
from specroll import load_config
from specroll.task import Task
from tests.support import mcp_server
from tests.support.episodes import flat, play
from tests.support.leftovers import eventually
from tests.support.runs import write_config

COMMAND = [sys.executable, mcp_server.__file__]


@pytest.fixture(autouse=True)
def _end_servers():
    yield
    while mcp._connections:
        mcp._connections.popitem()[1].close()


def test_a_model_calls_a_servers_tool(engine, tmp_path):
    setting = f"task.tools=[mcp+stdio:{' '.join(COMMAND)}]"
    tools = Task.load(load_config(write_config(tmp_path, engine.tiny), [setting])).tools
    for episode in flat(play(engine, tools=tools, tool_choice="add")):
        call = episode.tool_calls[0]
        assert (call.valid, call.result) == (True, str(call.arguments["a"] + call.arguments["b"]))


def test_errors_become_results_and_a_dead_server_is_started_again():
    tools = make_tools(pickle.loads(pickle.dumps(mcp_tools(COMMAND))))

    def result(name, **arguments):
        return asyncio.run(tools[name].call(arguments, 20, 100)).result

    assert result("add", a=1, b=2) == "3"
    assert result("add", a=1, b=10) == "Error: $.b: 10 is greater than the maximum of 9"
    first = result("misbehave")
    assert first.startswith("Error: no, says")
    assert result("misbehave") == first
    assert result("misbehave", how="die").startswith("Error")
    assert first != result("misbehave") != result("add", a=2, b=2) == "4"


def misbehave(tool, timeout_s=20, **arguments):
    return asyncio.run(tool.call(arguments, timeout_s, 100)).result


def test_a_server_that_hangs_is_replaced_and_named(caplog):
    tool = make_tools(mcp_tools(COMMAND))["misbehave"]
    first = misbehave(tool)

    async def hang_with_a_call_behind():
        hung = asyncio.create_task(tool.call({"seconds": 600}, 0.2, 100))
        await asyncio.sleep(0.1)
        behind = asyncio.create_task(tool.call({}, 60, 100))
        await hung
        return [call.result for call in await asyncio.gather(behind, tool.call({}, 20, 100))]

    behind, later = asyncio.run(hang_with_a_call_behind())
    assert later.startswith("Error: no, says")
    assert later != first
    assert "no result" not in behind
    assert caplog.text.count("with the tool misbehave answered nothing") == 1
    assert not psutil.pid_exists(int(first.split()[-1]))


def test_slow_calls_cost_a_server_its_place_only_if_nothing_else_is_answered(caplog):
    tool = make_tools(mcp_tools(COMMAND))["misbehave"]
    first = misbehave(tool)

    async def slow_together():
        await asyncio.gather(*(tool.call({"how": "ignore"}, 0.4, 100) for _ in range(4)))

    for _ in range(3):
        asyncio.run(slow_together())
        assert misbehave(tool) == first
    assert {misbehave(tool, 0.4, how="ignore") for _ in "123"} == {"Error: no result after 0.4 s"}
    assert misbehave(tool) != first
    assert caplog.text.count("let 3 calls in a row time out") == 1


def test_a_servers_own_secrets_reach_it_and_are_masked():
    flags = ["${PLAIN}", "${SEARCH_KEY}", "--token", "made0up2", "--api-key=made0up3"]
    tools = make_tools(mcp_tools(COMMAND + flags, {"SEARCH_KEY": "made0up1", "PLAIN": "shown"}))
    echo = misbehave(tools["misbehave"], how="echo")
    assert echo == "shown HIDDEN --token HIDDEN --api-key=HIDDEN"


@pytest.mark.parametrize("cursor", ["", "again"])
def test_odd_cursors_names_and_results_lose_nothing(cursor):
    tools = make_tools(mcp_tools(COMMAND, {"LAST_CURSOR": cursor}))
    assert {name: asyncio.run(tool.call({}, 20, 100)).result for name, tool in tools.items()} == {
        "files_link": "[resource_link file:///a.txt]",
        "fail": 'Error: {"code": 7}',
    }


def test_a_list_without_end_meets_the_deadline(monkeypatch):
    endless = {"LAST_CURSOR": "new"}
    mcp._connected(mcp._Command(tuple(COMMAND), tuple(endless.items())))
    monkeypatch.setattr(mcp, "_START_DEADLINE_S", 0.2)
    with pytest.raises(TaskError, match=r"did not list its tools \(TimeoutError"):
        mcp_tools(COMMAND, endless)


def test_the_server_ends_with_its_process():
    script = (
        f"import asyncio, rollout; tool = rollout.mcp_tools({COMMAND})[1]\n"
        "try: asyncio.run(tool())\nexcept RuntimeError as error: print(error)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert ran.returncode == 0, ran.stderr
    assert eventually(lambda: not psutil.pid_exists(int(ran.stdout.split()[-1])))


@pytest.mark.parametrize("command", ["no-such-program", f"{sys.executable} -c pass", "'"])
def test_a_server_that_does_not_start_is_named(command):
    with pytest.raises(TaskError, match=r"The MCP server .* did not list its tools") as raised:
        mcp_tools(f"{command} --api-key hunter2")
    assert "hunter2" not in str(raised.value)
