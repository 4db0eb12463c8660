import asyncio
from contextlib import closing

import pytest

from sglang_bridge import protocol
from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import server_info
from sglang_bridge.errors import EngineError, EngineRefusalError, MissingPluginError
from tests.support import patches
from tests.support.engines import sync
from tests.support.stock_client import StockClient
from tests.support.stub_engine import StubEngine
from tests.support.tiny import parameters, perturb
from weight_sync import SyncError

pytestmark = pytest.mark.contract


@pytest.mark.essential
def test_it_lists_the_live_hooks(engine):
    handshake = engine.handshake()
    routes = {f"update_weights_from_{route}" for route in ("tensor", "distributed", "disk", "ipc")}
    assert routes | {"init_lm_head"} <= {hook.rpartition(".")[2] for hook in handshake.live_hooks}
    assert (handshake.failed_hooks, handshake.draft.steps) == ([], 3)


def test_it_names_a_hook_that_failed(qwen3, start_engine):
    engine = start_engine(qwen3, setup=patches.lose_a_hook)
    with pytest.raises(SyncError, match=r"failed hooks: .*Scheduler\.no_such_method"):
        sync(engine, target=qwen3.model)


@pytest.mark.parametrize("plugin", [True, False])
def test_an_older_sglang_is_refused(qwen3, start_engine, plugin):
    engine = start_engine(qwen3, setup=patches.pose_as_old_sglang, plugin=plugin)
    with pytest.raises(SyncError, match=r"0\.5\.14, and the minimum is 0\.5\.15"):
        sync(engine, target=qwen3.model)
    if not plugin:
        with pytest.raises(MissingPluginError, match="Install specroll"):
            engine.handshake()


@pytest.mark.parametrize("key", [None, "another-key"])
def test_the_plugin_is_behind_sglangs_admin_key(engine, key):
    before, stranger = engine.weight_digests(), EngineClient(engine.url, key)
    for call in (
        stranger.weight_digests(),
        stranger.update_weights(protocol.UpdateWeightsRequest(push="p"), 1),
    ):
        with pytest.raises(EngineError, match="--admin-api-key in SPECROLL_ADMIN_KEY"):
            asyncio.run(call)
    with pytest.raises(EngineError, match="answered 401"):
        StockClient(stranger, 1).send_flattened(parameters(perturb(engine.tiny.load())))
    assert engine.weight_digests() == before
    assert engine.client.admin_key not in engine.log.read_text()


def test_a_garbled_question_does_no_harm(engine):
    with pytest.raises(EngineRefusalError, match="Refused"):
        engine.stock.post("weights_checker", {"action": protocol.QUERY_PREFIX + "{"})
    engine.assert_serves(engine.tiny.load())


@pytest.mark.parametrize(("busy", "running"), [(3, 7), (99, None)])
def test_a_busy_scheduler_is_asked_again_and_never_passed_over_silently(busy, running, caplog):
    with closing(StubEngine([1], 2, busy=busy)) as stub:
        info = asyncio.run(server_info(EngineClient(stub.url)))
    assert (info.max_running_requests, "too busy" in caplog.text) == (running, running is None)
