import asyncio
import socket
import subprocess
from contextlib import closing

import pytest

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.spec import EngineSpec
from tests.support.engines import ADMIN_KEY
from tests.support.forking import ForkedServer


def test_an_engine_that_fails_to_start_is_reported_with_its_log(qwen3, start_engine):
    with pytest.raises(EngineError, match=r"(?s)exited with status.*--no-such-flag"):
        start_engine(qwen3, extra_flags=("--no-such-flag",))


def assert_dies_with(message, tiny, folder, command, output):
    def spawn(flags, variables, log):
        log.write_text(output)
        (process := subprocess.Popen(command)).wait()
        return process

    spec = EngineSpec(tiny.model, None, "cpu")
    with (
        closing(EngineProcess(spec, folder / "log", spawn=spawn)) as engine,
        pytest.raises(EngineError, match=message),
    ):
        engine.check_alive()


def test_an_engine_that_needs_the_models_code_names_our_setting(qwen3, tmp_path):
    output = "Please pass the argument `trust_remote_code=True` to allow custom code\n"
    assert_dies_with(r"--trust-remote-code to engine\.flags", qwen3, tmp_path, ["false"], output)


def test_a_killed_engine_is_not_said_to_have_died_of_an_error_that_it_survived(qwen3, tmp_path):
    output = "ConnectionError: freeze_gc\nThe server is fired up and ready to roll!\n"
    command = ["sh", "-c", "kill -9 $$"]
    assert_dies_with(r"(?s)status -9.*ready to roll!$", qwen3, tmp_path, command, output)


def test_a_port_in_use_is_refused(qwen3):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(EngineError, match="port"):
        EngineProcess(EngineSpec(qwen3.model, None, "cpu"), None, other.getsockname()[1])


@pytest.mark.own_engine
def test_nothing_else_gets_the_port_while_the_engine_loads(qwen3, tmp_path):
    def spawn(flags, variables, log):
        for offset in (0, 13, *range(233, 240)):  # those that DP attention binds
            with socket.socket() as rival, pytest.raises(OSError, match="in use"):
                rival.bind(("127.0.0.1", int(flags[flags.index("--port") + 1]) + offset))
        return ForkedServer(flags, variables, log)

    spec = EngineSpec(qwen3.model, None, "cpu", admin_key=ADMIN_KEY)
    with closing(EngineProcess(spec, tmp_path / "engine.log", spawn=spawn)) as process:
        client = EngineClient(process.wait_until_ready(), ADMIN_KEY)
        assert asyncio.run(client.handshake()).staging_dir


def test_closing_an_engine_removes_its_own_files_only(engine, start_engine, leftovers):
    second = start_engine(engine.tiny, tensor_parallel=2)
    assert any(name.startswith("sgl_shm_") for name in leftovers.files())
    staging_dir = asyncio.run(engine.client.handshake()).staging_dir

    second.close()

    assert not leftovers.remaining(timeout_s=5)
    assert not leftovers.removed_files()
    assert asyncio.run(engine.client.handshake()).staging_dir == staging_dir


def test_a_call_to_a_silent_server_has_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = EngineClient(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(EngineError, match="did not answer within"):
            asyncio.run(client.with_timeout(0.2).post("flush_cache", {}))


@pytest.mark.contract
@pytest.mark.parametrize("route", ["server_info", "get_server_info"])
def test_the_admin_key_is_not_given_to_whoever_asks(engine, route):
    answer = str(asyncio.run(EngineClient(engine.url).get(route)))
    assert ("tp_size" in answer, ADMIN_KEY in answer) == (True, False)


@pytest.mark.essential
@pytest.mark.contract
def test_a_cpu_engine_that_slept_generates_as_before(engine):
    before = engine.greedy()
    engine.stock.post("release_memory_occupation", {})
    engine.stock.post("resume_memory_occupation", {})
    for reply, expected in zip(engine.greedy(), before, strict=True):
        assert reply.tokens == expected.tokens
        assert reply.log_probs == pytest.approx(expected.log_probs, abs=1e-4)
