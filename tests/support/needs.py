"""A pytest plugin that marks each test with what it needs, and counts the engines that start.

PYTEST_DONT_REWRITE, since the engine helpers import it before pytest does.
"""

import pytest

# A test that uses one of these fixtures needs what the markers say.
_MARKERS_OF = {
    "engine_pool": ["engine"],
    "start_engine": ["engine", "own_engine"],
    "leftovers": ["alone"],
}

start_seconds = []
_running = None


def require(marker):
    """Fails the running test unless it has `marker`, by which the tiers select it."""
    if _running and not _running.get_closest_marker(marker):
        pytest.fail(f"This test needs the marker `{marker}`, or a fixture that gives it.")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        markers = {marker for name in item.fixturenames for marker in _MARKERS_OF.get(name, ())}
        for marker in markers | ({"engine"} if item.get_closest_marker("own_engine") else set()):
            item.add_marker(marker)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _running
    _running = item


def pytest_terminal_summary(terminalreporter):
    if start_seconds:
        terminalreporter.line(
            f"{len(start_seconds)} engines started, in {sum(start_seconds):.0f} s"
        )
