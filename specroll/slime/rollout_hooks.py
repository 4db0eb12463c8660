"""The work done in slime's rollout manager, before and after each rollout."""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from draft import Draft
from rollout.metrics import STEP_KEY, Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, MissingPluginError
from sglang_bridge.probe import general_prompts
from specroll.asyncio_utils import run_sync
from specroll.config import WandbSettings
from specroll.errors import ConfigError
from specroll.monitor.alarms import FLEET, Alarm
from specroll.monitor.diagnose import MAX_TOLERANCE, falls_short
from specroll.monitor.logger import RunLogger
from specroll.monitor.monitor import Monitor, Traffic
from specroll.monitor.wandb import WandbLogger
from specroll.slime import samples, shared_store
from specroll.slime.draft_store import launch_draft
from specroll.slime.engines import SlimeEngines
from specroll.slime.settings import GENERATE, TRAIN_STEP, has_eagle3, settings_in, uses
from specroll.storage.run_dir import RunFolder


class RolloutHooks:
    """Syncs and checks the engines before each rollout, and logs its metrics afterwards."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.settings = settings = settings_in(args)
        host = args.sglang_router_ip
        host = f"[{host}]" if ":" in host and "[" not in host else host
        self.engines = SlimeEngines(f"http://{host}:{args.sglang_router_port}")
        self.rollouts = 0
        """The number of rollouts begun, evaluations included."""
        self.grammar_failures: dict[str, str] = {}
        self._draft: Draft | None = None
        self._has_trainer = uses(args, TRAIN_STEP)
        self._rollout_id = 0
        self._metrics: Metrics = {}
        self._counted: dict[str, tuple[str, AcceptCounts]] = {}
        self._checks_s = self._started = 0.0
        urls = run_sync(self.engines.discover())
        self._check_engines(urls)
        prompts = run_sync(general_prompts(self.engines.quick_client(urls[0])))
        parent = settings.out or (args.save and Path(args.save, "specroll", "runs"))
        run = RunFolder(Path(parent, time.strftime("%Y%m%d-%H%M%S")), settings) if parent else None
        self._monitor = Monitor(
            settings.monitor,
            self.engines.client,
            RunLogger(run, WandbLogger(WandbSettings(), None, {}), host_logs_rows=True),
            lambda: self._rollout_id,
            expect=None,
            check_grammars=uses(args, GENERATE),
            has_eagle3=has_eagle3(args),
        )
        self._monitor.freeze_probe(prompts, {}, provisional=True)

    def _check_engines(self, urls: list[str]) -> None:
        """Raises `ConfigError` if an EAGLE3 run has an engine that cannot take a draft push."""
        for url in urls if has_eagle3(self._args) else ():
            try:
                handshake = run_sync(self.engines.quick_client(url).handshake())
            except MissingPluginError as error:
                raise ConfigError(str(error)) from None
            if handshake.draft_steps is None:
                raise ConfigError(
                    f"{url} has no EAGLE3 draft. Start it with --speculative-algorithm EAGLE3."
                )
            if not handshake.reaches_all_ranks:
                raise ConfigError(
                    f"Some ranks of {url} cannot be reached. Remove --sglang-dp-size and "
                    "--sglang-pp-size, and run more engines."
                )

    def _take_trainer_reports(self) -> None:
        """Turns the trainer's new reports into metrics and alarms."""
        arrived = shared_store.take_trainer_reports()
        alarms = self.engines.targets.alarms(arrived)
        for trainer_report in arrived:
            measured, expected = trainer_report.measured, trainer_report.expected.accept_length
            self._metrics |= trainer_report.metrics | {
                "spec/expected_accept_length": expected,
                "spec/compared_accept_length": measured.accept_length,
            }
            if expected and falls_short(measured, expected, MAX_TOLERANCE):
                evidence = (
                    f"on episodes that the trainer saw, the accept length was "
                    f"{measured.accept_length:.2f}, where {expected:.2f} is expected"
                )
                alarms.append(Alarm("draft-not-running", FLEET, evidence))
        self._monitor.announce(alarms)

    def prepare(self, rollout_id: int, *, evaluation: bool = False) -> None:
        """Syncs the newest draft into the engines and checks them, before a rollout."""
        started, self._rollout_id = time.perf_counter(), rollout_id
        if has_eagle3(self._args):
            known = self._draft.version if self._draft else None
            newer = shared_store.newest_draft(known) if self._has_trainer else None
            self._draft = newer or self._draft or launch_draft(self._args)
        reports = run_sync(self.engines.reconcile(None if evaluation else rollout_id, self._draft))
        self._monitor.check(reports, self._traffic({}))
        if not self.engines.serving:
            raise EngineError(
                "\n".join(["No engine can serve.", *(str(r.problem) for r in reports)])
            )
        if self._has_trainer:
            if self.engines.fleet:
                shared_store.publish_fleet(self.engines.fleet)
            self._take_trainer_reports()
        self._monitor.enforce()
        self._counted = run_sync(self.engines.counts())
        self.rollouts += 1
        self.grammar_failures = {}
        self._started = time.perf_counter()
        self._checks_s += self._started - started

    def _traffic(self, counts: dict[str, AcceptCounts]) -> Traffic:
        args, engines = self._args, max(1, len(self.engines.serving))
        asked = args.rollout_batch_size * args.n_samples_per_prompt // engines
        return Traffic(counts, min(asked, args.sglang_server_concurrency), self.grammar_failures)

    def _fix_spec_info(self, finished: list[Any]) -> None:
        draft_tokens = self._args.sglang_speculative_num_draft_tokens
        for sample in finished:
            samples.fix_spec_info(sample, draft_tokens or self._monitor.draft_tokens)

    def finish_evaluation(self, output: Any) -> Any:
        """Fixes the speculation counts in an evaluation's output, and drops its failed samples."""
        for dataset in getattr(output, "data", output).values():
            self._fix_spec_info(list(samples.flattened(dataset.get("samples") or [])))
            samples.drop_failed_samples(dataset)
        return output

    def _live_counts(self, finished: list[Any]) -> dict[str, AcceptCounts]:
        """Returns each engine's accept counts for this rollout."""
        live = {
            url: now.since(self._counted[url][1])
            for url, (instance, now) in run_sync(self.engines.counts()).items()
            if self._counted.get(url, [None])[0] == instance
        }
        # Without the plugin there are only the samples, which don't name their engine.
        return live or {FLEET: AcceptCounts.total(map(samples.counts_of, finished))}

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

    def finish(self, rollout_id: int, output: Any) -> Any:
        """Sends sample metadata to the trainer, logs the metrics, and adds them to `output`."""
        if not hasattr(output, "samples"):  # the form that older rollout functions return
            from slime.rollout.base_types import RolloutFnTrainOutput

            output = RolloutFnTrainOutput(samples=output)
        rollout_s = time.perf_counter() - self._started
        finished = list(samples.flattened(output.samples))
        self._fix_spec_info(finished)
        samples.neutralise_failed_rewards(output.samples)
        version = self._draft.version if self._draft else None
        if self._has_trainer:
            shared_store.add_metadata(
                {shared_store.key_of(s.tokens): samples.metadata_of(s, version) for s in finished}
            )
        firsts = (next(samples.flattened(group)) for group in output.samples)
        self._monitor.freeze_probe(
            [s.tokens[: len(s.tokens) - s.response_length] for s in firsts], {}
        )

        traffic, steps = self._traffic(self._live_counts(finished)), self._monitor.draft_steps
        measured = {
            STEP_KEY: self._step(rollout_id),
            **self._metrics,
            **samples.sample_metrics(finished, self._args.reward_key, rollout_s),
            "sync/draft_version": version,
            "sync/target_verified_at": self.engines.targets.verified_at,
            "time/rollout_s": rollout_s,
            "time/checks_s": self._checks_s,
        }
        rows = [samples.episode_row(sample, self._args.reward_key) for sample in finished]
        row = self._monitor.finish_step(traffic, steps, measured, rows)
        output.metrics = row | (output.metrics or {})
        self._metrics, self._checks_s = {}, 0.0
        self._monitor.enforce()
        return output
