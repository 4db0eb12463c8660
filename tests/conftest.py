import gc
import os
from contextlib import ExitStack, closing
from itertools import count

import pytest
import torch

from sglang_bridge import versions
from specroll import Session, load_config
from tests.support import task
from tests.support.engine_pool import SharedEngines
from tests.support.engines import ADMIN_KEY, Engine
from tests.support.leftovers import Leftovers
from tests.support.routers import router_for
from tests.support.runs import write_config
from tests.support.tiny import Tiny

pytest_plugins = ["pytester", "tests.support.needs", "tests.support.skips"]
collect_ignore = ["gpu"]  # which runs without this file, by `make test-gpu`

os.environ |= {
    "SPECROLL_ADMIN_KEY": ADMIN_KEY,
    "WANDB_MODE": "offline",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SLIME_HOST_IP": "127.0.0.1",
}
# Garbage collection, which pytest repeats at its exit, takes seconds over the imported libraries.
gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("sglang"):
        if not getattr(versions.installed(), marker.args[0]):
            pytest.skip(f"this SGLang lacks {marker.args[0]}")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Tiny.cached(tmp_path_factory.mktemp("llama"), "llama", tied=True)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return Tiny.cached(tmp_path_factory.mktemp("qwen3"), "qwen3", tied=False)


@pytest.fixture(params=["llama", "qwen3"])
def tiny(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_engine(tmp_path):
    """Starts engines for this test alone, for a model or flags that no other test uses."""
    numbers = count()
    with ExitStack() as engines:

        def start(tiny, **options):
            log = tmp_path / f"engine-{next(numbers)}.log"
            return engines.enter_context(closing(Engine(tiny, log, **options)))

        yield start


@pytest.fixture(scope="session")
def engine_pool(tmp_path_factory):
    with closing(SharedEngines(tmp_path_factory)) as pool:
        yield pool


@pytest.fixture
def shared_engine(engine_pool):
    """Leases engines that outlive the test. It may push to them, pause them or kill them."""
    with ExitStack() as leases:
        yield lambda tiny, **options: leases.enter_context(engine_pool.lease(tiny, **options))


@pytest.fixture
def engine(qwen3, shared_engine):
    """Its episodes depend only on their seeds, so a test cannot meet a rare one by chance."""
    return shared_engine(qwen3, reproducible=True)


@pytest.fixture
def sharded(qwen3, shared_engine):
    return shared_engine(qwen3, tensor_parallel=2)


@pytest.fixture
def leftovers():
    watch = Leftovers()
    yield watch
    watch.kill()


@pytest.fixture
def join(tmp_path):
    def session(engine, *overrides, policy=None, others=(), **options):
        draft = f"draft.path={engine.tiny.draft}"
        return Session(
            load_config(write_config(tmp_path, engine.tiny), [draft, *overrides]),
            policy=policy or engine.tiny.load(),
            engines=[engine.url, *others],
            out=tmp_path / "run",
            **{"tools": [task.add], "reward": task.reward} | options,
        )

    return session


@pytest.fixture
def start_router():
    with ExitStack() as routers:
        yield lambda *engines, **options: routers.enter_context(router_for(engines, **options))
