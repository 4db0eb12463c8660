"""The work done in slime's rollout manager, before and after each rollout."""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from rollout.metrics import STEP_KEY, Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, MissingPluginError
from sglang_bridge.probe import general_prompts
from specroll.asyncio_utils import run_sync
from specroll.config import WandbSettings
from specroll.console import note
from specroll.errors import ConfigError
from specroll.monitor.alarms import FLEET, Alarm
from specroll.monitor.diagnose import MAX_TOLERANCE, falls_short
from specroll.monitor.logger import RunLogger
from specroll.monitor.monitor import Monitor, Traffic
from specroll.monitor.wandb import WandbLogger
from specroll.slime import framework, samples, shared_store
from specroll.slime.conflicts import check_deployment, settings_in
from specroll.slime.deployment import policy_router
from specroll.slime.draft_store import launch_draft
from specroll.slime.engines import SlimeEngines
from specroll.slime.live_counts import LiveCounts
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.settings import GENERATE, HOOKS, KEY, TRAIN_STEP, constrains, has_eagle3, uses
from specroll.slime.shared_store import PublishedDraft, TargetStatus
from specroll.slime.target_check import TargetCheck
from specroll.storage.run_dir import RunFolder

_LEARNING_ITERATIONS = 20
"""How long an untrained draft may accept little, before that is worth an alarm."""


class RolloutHooks:
    """Syncs and checks the engines before each rollout, and logs its metrics afterwards."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.settings = settings = settings_in(args)
        check_deployment(args, settings)
        self.functions = framework.Rollouts(args, settings.chain)
        self._never_rests = framework.never_rests(args, settings.chain)
        self._has_trainer = uses(args, TRAIN_STEP) and not getattr(args, "debug_rollout_only", 0)
        self._targets = TargetCheck(
            has_trainer=self._has_trainer and settings.verify_target_every > 0,
            expects_accepts=not settings.draft.untrained,
        )
        self._mtp = MtpCheck(trainer_has_layers=bool(getattr(args, "mtp_num_layers", None)))
        self.engines = SlimeEngines(policy_router(args), self._targets, self._mtp)
        self.rollouts = 0
        """The number of rollouts begun, evaluations included."""
        self.grammar_failures: dict[str, str] = {}
        self._served: PublishedDraft | None = None
        self._rollout_id = 0
        self._first_rollout_id: int | None = None
        self._metrics: Metrics = {}
        self._live = LiveCounts()
        self._checks_s = self._started = 0.0
        self._finished_at: float | None = None
        samples.label_evaluation_sets(args)
        urls = run_sync(self.engines.discover())
        self._pushes_drafts = has_eagle3(args) and not self.engines.is_disaggregated
        self._check_engines(urls)
        parent = settings.out or (args.save and Path(args.save, "specroll", "runs"))
        run = RunFolder(Path(parent, time.strftime("%Y%m%d-%H%M%S")), settings) if parent else None
        self._monitor = Monitor(
            settings.monitor,
            self.engines.client,
            RunLogger(run, WandbLogger(WandbSettings(), None, {}), host_logs_rows=True),
            lambda: self._rollout_id,
            expect=None,
            check_grammars=constrains(args, settings),
            has_eagle3=has_eagle3(args),
        )
        if not self.engines.is_disaggregated:  # such an engine cannot answer a request by itself
            prompts = run_sync(general_prompts(self.engines.quick_client(urls[0])))
            self._monitor.freeze_probe(prompts, {}, provisional=True)

    def _check_engines(self, urls: list[str]) -> None:
        """Raises `ConfigError` if an EAGLE3 run has an engine that cannot take a draft push."""
        for url in urls if has_eagle3(self._args) else ():
            try:
                handshake = run_sync(self.engines.quick_client(url).handshake())
            except MissingPluginError as error:
                raise ConfigError(str(error)) from None
            if self._pushes_drafts and handshake.draft_steps is None:
                raise ConfigError(
                    f"{url} has no EAGLE3 draft. Start it with --speculative-algorithm EAGLE3."
                )
            if self._pushes_drafts and not handshake.reaches_all_ranks:
                raise ConfigError(
                    f"Some ranks of {url} cannot be reached. Use DP attention or more engines, in "
                    "place of --sglang-dp-size alone or --sglang-pp-size."
                )

    def _talk_to_trainer(self) -> None:
        """Turns the trainer's new reports into metrics and alarms, and tells it of the target."""
        if not self._has_trainer:
            return
        arrived = shared_store.take_trainer_reports()
        self._targets.observe_trainer(arrived)
        self._mtp.observe_trainer(arrived)
        first = self._first_rollout_id or 0
        status = TargetStatus(self._targets.is_trusted, first, self._targets.matched_rollouts)
        shared_store.publish_target_status(status)
        for trainer_report in arrived:
            measured, expected = trainer_report.measured, trainer_report.expected.accept_length
            self._metrics |= trainer_report.metrics | {
                "spec/expected_accept_length": expected,
                "spec/compared_accept_length": measured.accept_length,
            }
            is_short = expected and falls_short(measured, expected, MAX_TOLERANCE)
            if is_short and not self._targets.is_suspect:
                evidence = (
                    f"on episodes that the trainer saw, the accept length was "
                    f"{measured.accept_length:.2f}, where {expected:.2f} is expected"
                )
                self._monitor.announce([Alarm("draft-not-running", FLEET, evidence)])

    def _choose_draft(self) -> None:
        """Takes the trainer's newest draft, unless the engines' target differs from its own."""
        served, newer = self._served, None
        if self._has_trainer and not (served and self._targets.alarms):
            newer = shared_store.newest_draft(served.draft.version if served else None)
        self._served = newer or served or PublishedDraft(launch_draft(self._args))

    def prepare(self, rollout_id: int, *, evaluation: bool = False) -> None:
        """Syncs the newest draft into the engines and checks them, before a rollout."""
        started, self._rollout_id = time.perf_counter(), rollout_id
        if self._first_rollout_id is None and not evaluation:
            self._first_rollout_id = rollout_id
        self._talk_to_trainer()  # at once, since an asynchronous trainer is starting too
        if self._never_rests:
            self._live.add_until(run_sync(self.engines.counts()))
        if self._pushes_drafts:
            self._choose_draft()
        draft = self._served.draft if self._served else None
        reports = run_sync(self.engines.reconcile(None if evaluation else rollout_id, draft))
        self._talk_to_trainer()
        self._monitor.announce(self._targets.alarms + self._mtp.alarms)
        self._monitor.check(reports, self._traffic({}))
        if not self.engines.serving:
            raise EngineError(
                "\n".join(["No engine can serve.", *(str(r.problem) for r in reports)])
            )
        if self._has_trainer and self.engines.fleet:
            shared_store.publish_fleet(self.engines.fleet, self.engines.layouts)
        self._monitor.enforce()
        self._live.skip_to(run_sync(self.engines.counts()))
        self.rollouts += 1
        self._started = time.perf_counter()
        self._checks_s += self._started - started

    def run(self, rollout_id: int, data_source: Any, *, evaluation: bool) -> Any:
        """Calls the user's rollout function, or the framework's own."""
        return self.functions.run(
            rollout_id,
            data_source,
            evaluation=evaluation,
            weight_version=lambda: run_sync(self.engines.weight_version()),
        )

    def _traffic(self, counts: dict[str, AcceptCounts], rollout_s: float = 0.0) -> Traffic:
        args, engines = self._args, max(1, len(self.engines.serving))
        asked = args.rollout_batch_size * args.n_samples_per_prompt // engines
        is_learning = self.settings.draft.untrained and self._rollout_id < _LEARNING_ITERATIONS
        return Traffic(
            counts,
            min(asked, args.sglang_server_concurrency),
            self.grammar_failures,
            judges_draft=self._targets.is_trusted and not is_learning,
            target_is_suspect=self._targets.is_suspect,
            rollout_s=rollout_s,
        )

    def _fix_spec_info(self, finished: list[Any]) -> None:
        draft_tokens = self._args.sglang_speculative_num_draft_tokens
        for sample in finished:
            samples.fix_spec_info(sample, draft_tokens or self._monitor.draft_tokens)

    def finish_evaluation(self, output: Any) -> Any:
        """Fixes the speculation counts in an evaluation's output, and drops its failed samples."""
        args = self._args
        group_size = args.n_samples_per_eval_prompt if getattr(args, "log_passrate", 0) else 1
        for dataset in getattr(output, "data", output).values():
            self._fix_spec_info(list(samples.flattened(dataset.get("samples") or [])))
            samples.drop_failed_samples(dataset, group_size)
        self._live.skip_to(run_sync(self.engines.counts()))
        return output

    def _live_counts(self, finished: list[Any]) -> dict[str, AcceptCounts]:
        """Returns each engine's accept counts for this rollout."""
        self._live.add_until(run_sync(self.engines.counts()))
        # Without the plugin there are only the samples, which don't name their engine.
        return self._live.take() or {FLEET: AcceptCounts.total(map(samples.counts_of, finished))}

    def _step(self, rollout_id: int) -> int:
        """Returns the value of slime's wandb step axis for a rollout."""
        args = self._args
        if not getattr(args, "wandb_always_use_train_step", False):
            return rollout_id
        return int(
            rollout_id
            * args.rollout_batch_size
            * args.n_samples_per_prompt
            // args.global_batch_size
        )

    def _generation_seconds(self) -> float:
        """Returns the time in which the engines generated the rollout that has just ended."""
        last, self._finished_at = self._finished_at, time.perf_counter()
        return self._finished_at - (last if last and self._never_rests else self._started)

    def _draft_metrics(self, rollout_id: int) -> Metrics:
        if self._served is None:
            return {}
        data_id = self._served.data_rollout_id
        lag = None if data_id is None else rollout_id - data_id
        return {"sync/draft_version": self._served.draft.version, "draft/lag": lag}

    def _send_metadata(self, finished: list[Any], rollout_s: float) -> None:
        version = self._served.draft.version if self._served and not self._never_rests else None
        is_suspect = self._targets.is_suspect
        shared_store.add_metadata(
            {
                shared_store.key_of(s.tokens): samples.metadata_of(
                    s, version, is_suspect=is_suspect, rollout_s=rollout_s
                )
                for s in finished
            }
        )

    def _warn_of_unused_tools(self, finished: list[Any]) -> None:
        has_episodes = any(samples.METADATA_KEY in sample.metadata for sample in finished)
        if self.settings.shapes_turns and not has_episodes:
            note(
                f"No sample of the first rollout used {KEY}.tools or {KEY}.rollout. Your generate "
                f"or rollout function must await {HOOKS[GENERATE]} for those that should."
            )

    def finish(self, rollout_id: int, output: Any) -> Any:
        """Sends sample metadata to the trainer, logs the metrics, and adds them to `output`."""
        output = framework.train_output(self._args, output)
        rollout_s = self._generation_seconds()
        finished = list(samples.flattened(output.samples))
        self._fix_spec_info(finished)
        samples.neutralise_failed_rewards(output.samples)
        if rollout_id == self._first_rollout_id:
            self._warn_of_unused_tools(finished)
        counts = self._live_counts(finished)
        self._targets.observe_traffic(rollout_id, AcceptCounts.total(counts.values()))
        self._talk_to_trainer()
        self._monitor.announce(self._targets.alarms + self._mtp.alarms)
        if self._has_trainer:
            self._send_metadata(finished, rollout_s)
        if not self.engines.is_disaggregated:
            firsts = (next(samples.flattened(group)) for group in output.samples)
            self._monitor.freeze_probe(
                [s.tokens[: len(s.tokens) - s.response_length] for s in firsts], {}
            )

        measured = {
            STEP_KEY: self._step(rollout_id),
            **self._metrics,
            **samples.sample_metrics(output.samples, self._args.reward_key, rollout_s),
            **self._draft_metrics(rollout_id),
            "sync/target_verified_at": self._targets.verified_at,
            "sync/mtp_verified_at": self._mtp.verified_at,
            "time/rollout_s": rollout_s,
            "time/checks_s": self._checks_s,
        }
        rows = [samples.episode_row(sample, self._args.reward_key) for sample in finished]
        steps = self._monitor.draft_steps
        row = self._monitor.finish_step(self._traffic(counts, rollout_s), steps, measured, rows)
        output.metrics = row | (output.metrics or {})
        self._metrics, self._checks_s, self.grammar_failures = {}, 0.0, {}
        self._monitor.enforce()
        return output
