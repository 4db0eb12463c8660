import uuid

import pytest
import ray

from sglang_bridge.launch.ray_instance import ray_instance


@pytest.fixture(scope="package")
def _ray(tmp_path_factory):
    with ray_instance(tmp_path_factory.mktemp("ray") / "logs"):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def cluster(_ray):
    """Arguments of `join_ray`. A namespace of its own gives each test a new shared store."""
    return _ray, uuid.uuid4().hex
