"""Runs `specroll doctor` and prints its findings as tables or JSON."""

import asyncio
import json
import logging
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from draft import Draft
from sglang_bridge.client import EngineClient, distinct_urls, resolve_admin_key
from sglang_bridge.errors import MissingPluginError
from sglang_bridge.router import engines_behind
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.monitor.alarms import Alarm
from specroll.monitor.diagnose import EngineHealth
from specroll.monitor.doctor import Doctor, HealthReport


def _summary(health: EngineHealth, alarms: Sequence[Alarm]) -> dict[str, Any]:
    summary: dict[str, Any] = {"url": health.engine}
    if status := health.status:
        info, plugin = status.info, status.plugin
        absent = "missing" if isinstance(plugin, MissingPluginError) else f"unknown: {plugin}"
        never_drafted = health.probe and not health.probe.verify_steps
        is_on = info.speculative_algorithm and not never_drafted
        summary |= {
            "sglang": info.version,
            "plugin": "live" if status.handshake else absent,
            "speculation": info.speculative_algorithm if is_on else "off",
            "max_running_requests": info.max_running_requests,
            "reproducible": info.specroll_reproducible,
        }
        if draft := status.handshake and status.handshake.draft:
            summary |= {"rule": draft.rule, "lookup": draft.lookup}
    if health.seeds:
        summary |= {"seeded_tokens": health.seeds.tokens, "same_without_draft": health.seeds.equal}
    return summary | {
        "draft_verified": health.draft_is_verified,
        "probe_accept_length": health.probe and health.probe.accept_length,
        "expected_accept_length": health.expected and health.expected.accept_length,
        "findings": [alarm.as_record() for alarm in alarms if alarm.engine == health.engine],
    }


def _table(summary: dict[str, Any]) -> Table:
    table = Table(summary["url"], "" if summary["findings"] else "no finding")
    table.columns[0].no_wrap = True
    table.columns[1].overflow = "fold"
    for key, value in summary.items():
        if key not in ("url", "findings") and value is not None:
            text = f"{value:.2f}" if isinstance(value, float) else str(value)
            table.add_row(key.replace("_", " "), text)
    for finding in summary["findings"]:
        table.add_section()
        style = "green" if finding["repaired"] else "red"
        table.add_row(finding["name"], f"{finding['evidence']}.\n{finding['fix']}", style=style)
    return table


def run_doctor(
    urls: Sequence[str], model: str | None, draft: str | None, *, repair: bool, as_json: bool
) -> bool:
    """Diagnoses the engines, prints the findings, and returns whether none is left unrepaired."""
    urls = distinct_urls(urls, ConfigError)
    if repair and not (model or draft):
        raise ConfigError("--repair needs the right weights. Give --model, --draft or both.")
    target = local_folder(model) if model else None
    loaded = Draft.load(local_folder(draft, DRAFT_FILES), target) if draft else None
    logging.getLogger("weight_sync").setLevel(logging.ERROR)  # the findings repeat its warnings

    async def check_engines() -> HealthReport:
        key = resolve_admin_key()
        doctor = Doctor(
            [EngineClient(url, key) for url in await engines_behind(urls)], target, loaded
        )
        report = await doctor.examine()
        return await doctor.repair(report) if repair else report

    report = asyncio.run(check_engines())
    summaries = [_summary(health, report.alarms) for health in report.fleet]
    is_healthy = all(alarm.repaired or alarm.name == "engine-busy" for alarm in report.alarms)
    if as_json:
        print(json.dumps({"healthy": is_healthy, "engines": summaries}, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(*map(_table, summaries))
    return is_healthy
