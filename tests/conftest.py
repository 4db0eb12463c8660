import os
from contextlib import ExitStack, closing
from itertools import count

import pytest
import torch

from sglang_bridge import versions
from specroll import Session, load_config
from tests.support import task
from tests.support.engines import ADMIN_KEY, Engine, sync
from tests.support.leftovers import Leftovers
from tests.support.routers import router_for
from tests.support.runs import write_config
from tests.support.tiny import Tiny

os.environ |= {
    "SPECROLL_ADMIN_KEY": ADMIN_KEY,
    "WANDB_MODE": "offline",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SLIME_HOST_IP": "127.0.0.1",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("sglang"):
        if not getattr(versions.installed(), marker.args[0]):
            pytest.skip(f"this SGLang lacks {marker.args[0]}")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Tiny.build(tmp_path_factory.mktemp("llama"), "llama", tied=True)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return Tiny.build(tmp_path_factory.mktemp("qwen3"), "qwen3", tied=False)


@pytest.fixture(params=["llama", "qwen3"])
def tiny(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_engine(tmp_path):
    """Starts engines that the test may change or kill."""
    numbers = count()
    with ExitStack() as engines:

        def start(tiny, **options):
            log = tmp_path / f"engine-{next(numbers)}.log"
            return engines.enter_context(closing(Engine(tiny, log, **options)))

        yield start


@pytest.fixture(scope="session")
def engine(qwen3, tmp_path_factory):
    """One engine for all the tests that leave its weights alone."""
    with closing(Engine(qwen3, tmp_path_factory.mktemp("engine") / "engine.log")) as shared:
        yield shared


@pytest.fixture(scope="module")
def _sharded(qwen3, tmp_path_factory):
    log = tmp_path_factory.mktemp("sharded") / "engine.log"
    with closing(Engine(qwen3, log, tensor_parallel=2)) as shared:
        yield shared


@pytest.fixture
def sharded(_sharded):
    """A TP 2 engine that tests may change, but not kill. Each gets it back as it started."""
    tiny = _sharded.tiny
    sync(_sharded, target=tiny.model, draft=tiny.load_draft())
    return _sharded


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
            tools=[task.add],
            reward=task.reward,
            engines=[engine.url, *others],
            out=tmp_path / "run",
            **options,
        )

    return session


@pytest.fixture
def start_router():
    with ExitStack() as routers:
        yield lambda *engines: routers.enter_context(router_for(engines))
