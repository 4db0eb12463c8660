import json
import shlex
import sys
import uuid
from pathlib import Path

import pytest
import ray
import yaml

from sglang_bridge import versions
from sglang_bridge.launch.ray_instance import ray_instance
from tests.support.tiny import question

SCRIPT = """
import json, sys
print(json.dumps(sys.argv[1:]), flush=True)
sys.stdin.read()
sys.exit(7)
"""


@pytest.fixture(scope="package")
def _ray(tmp_path_factory):
    with ray_instance(tmp_path_factory.mktemp("ray") / "logs"):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def cluster(_ray):
    """Arguments of `join_ray`. A namespace of its own gives each test a new shared store."""
    return _ray, uuid.uuid4().hex


@pytest.fixture
def keyless_engine(qwen3, shared_engine):
    if versions.installed().needs_admin_key:
        pytest.skip("slime sends no admin key")
    return shared_engine(qwen3, admin_key=None)


@pytest.fixture
def prompt_file(tmp_path):
    rows = [{"input": question(a, 2), "label": str(a + 2)} for a in range(8)]
    (file := tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@pytest.fixture
def slime_command(qwen3, tmp_path, monkeypatch):
    """Writes a config, and returns it with a command that has `flags`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)

    def config_and_words(flags="", **settings):
        settings = {"draft": {"path": str(qwen3.draft)}} | settings
        (config := tmp_path / "specroll.yaml").write_text(yaml.safe_dump({"specroll": settings}))
        given = ["--hf-checkpoint", str(qwen3.model), *shlex.split(flags)]
        return config, [sys.executable, "train.py", *given]

    return config_and_words
