"""A pytest plugin that fails a skipped test, unless a file lists its reason as allowed."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--allowed-skips",
        type=Path,
        metavar="FILE",
        help="Fail a test or module that is skipped for a reason that is no line of FILE.",
    )


def _fail_unless_allowed(report, config):
    if (file := config.getoption("allowed_skips")) and report.skipped:
        is_xfail = hasattr(report, "wasxfail")
        reason = report.wasxfail if is_xfail else report.longrepr[2].removeprefix("Skipped: ")
        if reason not in file.read_text().splitlines():
            report.outcome = "failed"
            report.longrepr = f"Skipped for a reason that {file} does not allow: {reason}"
            vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unless_allowed((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unless_allowed((yield), collector.config)
