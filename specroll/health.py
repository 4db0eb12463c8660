"""Checks that engines run the draft that they hold, by comparing a probe with the trainer's."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from draft.target import HuggingFaceTarget
from rollout.diagnosis import Alarm, Evidence, diagnose, out_of_service
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from specroll.blocking import wait_for
from specroll.distilling import Episode, read_features
from specroll.packing import Packer
from specroll.session_draft import SessionDraft
from weight_sync import EngineReport, Verdict


@dataclass(frozen=True)
class Health:
    alarms: list[Alarm]
    metrics: dict[str, float | None]


class HealthCheck:
    def __init__(self, target: HuggingFaceTarget, packer: Packer, draft: SessionDraft) -> None:
        self._target = target
        self._packer = packer
        self._draft = draft
        self._probe: Probe | None = None
        self._out_of_service: set[str] = set()

    def fix_probe(self, prompts: Sequence[list[int]]) -> None:
        """The first prompts of a run stay its probe, so that readings can be compared."""
        self._probe = self._probe or Probe(prompts[:4])

    def _expect(self, probe: Probe, replies: list[list[int]]) -> AcceptCounts:
        episodes = [
            Episode.unconstrained([*prompt, *reply], len(prompt))
            for prompt, reply in zip(probe.prompts, replies, strict=True)
        ]
        objective = self._draft.served_objective()
        accepts = [
            accepted
            for features in read_features(self._target, self._packer, self._draft.layers, episodes)
            for accepted in objective.expected_accepts(features, probe.new_tokens)
        ]
        return AcceptCounts(tuple(torch.tensor(accepts).bincount().tolist()))

    def _run_probe(self, probe: Probe, urls: list[str]) -> tuple[list[AcceptCounts], AcceptCounts]:
        async def ask() -> tuple[list[AcceptCounts], list[list[int]]]:
            measuring = asyncio.gather(*(probe.measure(EngineClient(url)) for url in urls))
            replying = probe.replies(EngineClient(urls[0]), self._draft.steps)
            return await asyncio.gather(measuring, replying)

        measured, replies = wait_for(ask())
        return measured, self._expect(probe, replies)

    def _newly_out_of_service(self, reports: Sequence[EngineReport]) -> list[Alarm]:
        known, failed = self._out_of_service, [report for report in reports if not report.serving]
        self._out_of_service = {report.url for report in failed}
        return [out_of_service(r.url, str(r.problem)) for r in failed if r.url not in known]

    def run(self, reports: Sequence[EngineReport]) -> Health:
        alarms = self._newly_out_of_service(reports)
        reports = [report for report in reports if report.serving]
        measured, expected = [AcceptCounts()] * len(reports), AcceptCounts()
        if self._probe:
            measured, expected = self._run_probe(self._probe, [report.url for report in reports])
        for report, counts in zip(reports, measured, strict=True):
            verified = report.verdict is Verdict.VERIFIED
            lengths = (counts.accept_length, expected.accept_length)
            alarms += diagnose(Evidence(report.url, verified, report.drifted, *lengths))
        return Health(
            alarms,
            {
                "spec/probe_accept_length": AcceptCounts.total(measured).accept_length,
                "spec/expected_accept_length": expected.accept_length,
                "sync/verified_engines": sum(r.verdict is Verdict.VERIFIED for r in reports),
                "sync/pause_s": max(report.pause_s for report in reports),
                "health/alarms": len(alarms),
                "health/repairs": sum(alarm.repaired for alarm in alarms),
            },
        )
