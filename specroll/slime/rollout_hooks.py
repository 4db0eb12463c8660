"""The work done in slime's rollout manager, before and after each rollout."""

import time
from argparse import Namespace
from typing import Any

from draft.base import TrainedKind
from rollout.metrics import STEP_KEY, Metrics
from rollout.sigalrm.signals import allow_in_threads
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, MissingPluginError
from sglang_bridge.probe import general_prompts
from specroll.asyncio_utils import run_sync
from specroll.config.settings import WandbSettings
from specroll.console import note
from specroll.errors import ConfigError, HealthError
from specroll.monitor.alarms import FLEET, Alarm, tolerating
from specroll.monitor.draft_use import DraftUseMeter
from specroll.monitor.logger import RunLogger
from specroll.monitor.monitor import Monitor
from specroll.monitor.policy import DivergedError
from specroll.monitor.traffic import LEARNING_ITERATIONS, Traffic
from specroll.monitor.wandb import WandbLogger
from specroll.slime import (
    branches,
    framework,
    run_folder,
    samples,
    shared_store,
    stopping,
    store_actor,
)
from specroll.slime.conflicts import check_deployment, settings_in
from specroll.slime.deployment import policy_router
from specroll.slime.draft_store import is_ever_saved, launch_draft
from specroll.slime.engines import SlimeEngines
from specroll.slime.gap_check import GapCheck
from specroll.slime.live_counts import LiveCounts
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.sampling_check import SamplingCheck
from specroll.slime.settings import (
    GENERATE,
    HOOKS,
    KEY,
    TRAIN_STEP,
    SlimeSettings,
    constrains,
    trained_kind_in,
    trains_draft,
    uses,
)
from specroll.slime.shared_store import PublishedDraft
from specroll.slime.target_check import TargetCheck
from specroll.slime.trainer_link import TrainerLink
from specroll.storage.run_dir import RunFolder

_LONGEST_WAIT = 10
"""The iterations for which a new draft waits, where slime never flushes the prefix cache."""


def warn_of_losses(args: Namespace, settings: SlimeSettings) -> None:
    """Says what the run will not keep, since a run without `slime-run` has no summary."""
    if not (settings.out or args.save):
        note(f"Metrics and events are written to no folder. Add --save, or set {KEY}.out.")
    if trains_draft(args, settings) and not is_ever_saved(args):
        note("What the draft learns is lost when the run ends. Add --save and --save-interval.")


class RolloutHooks:
    """Syncs and checks the engines before each rollout, and logs its metrics afterwards.

    It serves one job. If slime keeps its rollout manager for another, `earlier` is the last one's.
    """

    def __init__(self, args: Namespace, earlier: "RolloutHooks | None" = None) -> None:
        self.args = args
        self.settings = settings = settings_in(args)
        check_deployment(args, settings)
        warn_of_losses(args, settings)
        allow_in_threads()  # slime calls rewards off the main thread
        self.functions = framework.Rollouts(args, settings.chain)
        self._never_rests = framework.never_rests(args, settings.chain)
        store_actor.join(args)
        has_trainer = uses(args, TRAIN_STEP) and not getattr(args, "debug_rollout_only", 0)
        self._targets = TargetCheck(
            has_trainer=has_trainer and settings.verify_target_every > 0,
            expects_accepts=not settings.draft.untrained,
        )
        self._mtp = MtpCheck(trainer_has_layers=bool(getattr(args, "mtp_num_layers", None)))
        self._trainer = TrainerLink(args, self._targets, self._mtp) if has_trainer else None
        keeps_cache = framework.pushes_per_flush(args) != 1
        self.engines = SlimeEngines(
            policy_router(args), self._targets, self._mtp, keeps_cache=keeps_cache
        )
        self._gaps = GapCheck(args, settings.chain, self.engines) if has_trainer else None
        self._sampling = SamplingCheck(args, settings.chain) if has_trainer else None
        self._data_source: Any = None
        if earlier:
            self.engines.take_over(earlier.engines)
        self.rollouts = 0
        """The number of rollouts begun, evaluations included."""
        self.grammar_failures: dict[str, str] = {}
        self._served: PublishedDraft | None = None
        self._rollout_id = self._served_since = 0
        self._first_rollout_id: int | None = None
        self._live, self._draft_use = LiveCounts(), DraftUseMeter()
        self._checks_s = self._started = 0.0
        self._finished_at: float | None = None
        samples.label_evaluation_sets(args)
        urls = run_sync(self.engines.discover())
        kind = trained_kind_in(args)
        self._pushes_drafts = bool(kind) and not self.engines.is_disaggregated
        if kind:
            self._check_engines(urls, kind)
        failures: list[Alarm] = []
        self._run: RunFolder | None = None
        with tolerating("the run folder", failures.append):
            self._run = run_folder.new_run_folder(args, settings)
        self._monitor = Monitor(
            settings.monitor,
            self.engines.client,
            RunLogger(self._run, WandbLogger(WandbSettings(), None, {}), host_logs_rows=True),
            check_grammars=constrains(args, settings),
            algorithm=kind.draft.algorithm if kind else None,
        )
        self._monitor.announce(failures)
        self._monitor.ledger.trainer_gpus = run_folder.trainer_gpus(args)
        if not self.engines.is_disaggregated:  # such an engine cannot answer a request by itself
            prompts = run_sync(general_prompts(self.engines.quick_client(urls[0])))
            self._monitor.fleet.freeze_probe(prompts, {}, provisional=True)

    def _check_engines(self, urls: list[str], kind: TrainedKind) -> None:
        """Raises `ConfigError` if an engine cannot take a push of this kind of draft."""
        for url in urls:
            try:
                handshake = run_sync(self.engines.quick_client(url).handshake())
            except MissingPluginError as error:
                raise ConfigError(str(error)) from None
            if not self._pushes_drafts:
                continue
            if not (handshake.draft and handshake.draft.algorithm in kind.algorithms):
                raise ConfigError(
                    f"{url} has no {kind.title}. Start it with --speculative-algorithm "
                    f"{kind.draft.algorithm}."
                )
            if not handshake.reaches_all_ranks:
                raise ConfigError(
                    f"Some ranks of {url} cannot be reached. Use DP attention or more engines, in "
                    "place of --sglang-dp-size alone or --sglang-pp-size."
                )

    def _talk_to_trainer(self) -> None:
        if self._trainer:
            self._monitor.announce(self._trainer.exchange(self._rollout_id, self._first_rollout_id))

    def _enforce(self) -> None:
        """Ends the run for an alarm that stops it, or has the trainer save first and do that."""
        try:
            self._monitor.enforce()
        except HealthError as error:
            if self._run:
                self._run.log_ending(error)
            has_unsaved_steps = self._trainer and self._trainer.has_unsaved_steps
            if isinstance(error, DivergedError) or not has_unsaved_steps:
                raise
            note("The run stops before its next train step, once the trainer has saved it.")
            with self._monitor.tolerating("the position in the prompts"):
                stopping.save_position(self.args, self._data_source, self._rollout_id)
            shared_store.STOPS.add(str(error))

    def _check_policy(self, finished: list[Any]) -> None:
        """Judges the trainer's latest numbers, and asks it for this batch's."""
        if self._trainer and self._gaps and self._sampling:
            at, sampling = self._rollout_id, self._sampling
            self._monitor.after_training(self._trainer.take_reading(self._gaps.take(at)))
            with self._monitor.tolerating("the log-prob gap"):
                self._gaps.request(at, finished)
            with self._monitor.tolerating("the check of sampling"):
                self._monitor.judge_sampling(sampling.take(at), sampling.settings_are_known)
                sampling.request(at, finished, self._gaps.trainers_version(at))

    def _waits_for_a_flush(self) -> bool:
        """Returns whether a new draft is held back, as its push would flush a cache that is kept.

        Where slime never flushes, a draft is pushed after some iterations all the same.
        """
        if (pushes := framework.pushes_per_flush(self.args)) == 1:
            return False
        is_due = pushes is None and self._rollout_id - self._served_since >= _LONGEST_WAIT
        return not is_due and run_sync(self.engines.has_old_cache())

    def _choose_draft(self) -> None:
        """Takes the trainer's newest draft, unless the engines' target differs from its own."""
        if self._trainer and trains_draft(self.args, self.settings):
            newer = None
            if self._served is None:
                newer = shared_store.DRAFT.get()
            elif not (self._targets.alarms or self._waits_for_a_flush()):
                newer = shared_store.DRAFT.get(self._served.draft.version)
            if newer:
                self._served, self._served_since = newer, self._rollout_id
                self._monitor.fleet.schedule.call_for_one()
        if self._served is None:
            self._served = PublishedDraft(launch_draft(self.args))
            self._served_since = self._rollout_id

    def prepare(self, rollout_id: int, *, evaluation: bool = False) -> None:
        """Syncs the newest draft into the engines and checks them, before a rollout."""
        started = time.perf_counter()
        self._rollout_id = self._monitor.step = rollout_id
        if self._first_rollout_id is None and not evaluation:
            self._first_rollout_id = rollout_id
            with self._monitor.tolerating("the time saved by earlier starts"):
                rows = self._run and run_folder.earlier_rows(self._run, self._step(rollout_id))
                self._monitor.ledger.resume(rows or ())
        self._talk_to_trainer()  # at once, since an asynchronous trainer is starting too
        if self._never_rests:
            self._live.add_until(run_sync(self.engines.counts()))
        if self._pushes_drafts:
            self._choose_draft()
        draft = self._served.draft if self._served else None
        reports = run_sync(self.engines.reconcile(None if evaluation else rollout_id, draft))
        self._talk_to_trainer()
        self._monitor.announce(self._targets.alarms + self._mtp.alarms)
        self._monitor.examine_engines(reports, self._traffic({}))
        self._monitor.judge_engines()
        if not self.engines.serving:
            raise EngineError(
                "\n".join(["No engine can serve.", *(str(r.problem) for r in reports)])
            )
        if self._trainer:
            shared_store.publish_fleet(self.engines.fleet, self.engines.layouts)
        self._enforce()
        if self._gaps:
            self._gaps.rescore()
        self._live.skip_to(run_sync(self.engines.counts()))
        if not self.rollouts:  # engines may have served others
            self._monitor.restart_speedup()
        self.rollouts += 1
        self._started = time.perf_counter()
        self._checks_s += self._started - started

    def run(self, rollout_id: int, data_source: Any, *, evaluation: bool) -> Any:
        """Calls the user's rollout function, or the framework's own."""
        self._data_source = data_source
        version = None
        if framework.is_miles(self.args) and not evaluation:
            version = run_sync(self.engines.weight_version())
        return self.functions.run(
            rollout_id, data_source, evaluation=evaluation, weight_version=version
        )

    def _traffic(self, counts: dict[str, AcceptCounts], rollout_s: float = 0.0) -> Traffic:
        args, engines = self.args, max(1, len(self.engines.serving))
        asked = args.rollout_batch_size * args.n_samples_per_prompt // engines
        is_learning = self.settings.draft.untrained and self._rollout_id < LEARNING_ITERATIONS
        return Traffic(
            counts,
            min(asked, args.sglang_server_concurrency),
            self.grammar_failures,
            judges_draft=self._targets.is_trusted and not is_learning,
            target_is_suspect=self._targets.is_suspect,
            rollout_s=rollout_s,
            pushes_target=False,
        )

    def _fix_spec_info(self, finished: list[Any]) -> None:
        draft_tokens = self.args.sglang_speculative_num_draft_tokens
        with self._monitor.tolerating("the samples' speculation counts"):
            for sample in finished:
                samples.fix_spec_info(sample, draft_tokens or self._monitor.fleet.draft_tokens)

    def finish_evaluation(self, output: Any) -> Any:
        """Fixes the speculation counts in an evaluation's output, and drops its failed samples."""
        args = self.args
        group_size = args.n_samples_per_eval_prompt if getattr(args, "log_passrate", 0) else 1
        with self._monitor.tolerating("an evaluation's results"):
            for dataset in getattr(output, "data", output).values():
                self._fix_spec_info(list(samples.flattened(dataset.get("samples") or [])))
                samples.drop_failed_samples(dataset, group_size)
        self._live.skip_to(run_sync(self.engines.counts()))
        self._monitor.ignore_traffic_since(self._monitor.fleet.handshakes())
        return output

    def _live_counts(self, finished: list[Any]) -> dict[str, AcceptCounts]:
        """Returns each engine's accept counts for this rollout."""
        self._live.add_until(run_sync(self.engines.counts()))
        if not (counts := self._live.take()):
            # Without the plugin there are only the samples, which don't name their engine.
            with self._monitor.tolerating("the samples' speculation counts"):
                counts = {FLEET: AcceptCounts.total(map(samples.counts_of, finished))}
        return counts

    def _step(self, rollout_id: int) -> int:
        """Returns the value of slime's wandb step axis for a rollout."""
        args = self.args
        if not getattr(args, "wandb_always_use_train_step", False):
            return rollout_id
        sampled = rollout_id * args.rollout_batch_size * args.n_samples_per_prompt
        return int(sampled // args.global_batch_size)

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

    def _send_metadata(self, finished: list[Any]) -> None:
        version = self._served.draft.version if self._served and not self._never_rests else None
        is_suspect = self._targets.is_suspect
        metadata = {}
        failures: list[Alarm] = []
        for sample in finished:  # one by one, so that an odd sample costs the others nothing
            with tolerating("the samples' metadata for the draft", failures.append):
                metadata[shared_store.key_of(sample.tokens)] = samples.metadata_of(
                    sample, version, is_suspect=is_suspect
                )
        self._monitor.announce(failures[:1])
        shared_store.add_metadata(metadata, framework.replayed_rollouts(self.args))

    def _send_draft_use(self, traffic: Traffic) -> None:
        if self._trainer and trains_draft(self.args, self.settings):
            is_new = self._served_since == self._rollout_id != self._first_rollout_id
            upkeep_s = self._monitor.fleet.schedule.cost_s if is_new else 0.0
            shared_store.DRAFT_USE.put(self._draft_use.read(traffic.engines, traffic, upkeep_s))

    def _warn_of_unused_tools(self, finished: list[Any]) -> None:
        has_episodes = any(map(samples.own_data, finished))
        if self.settings.shapes_turns and not has_episodes:
            note(
                f"No sample of the first rollout used {KEY}.tools or {KEY}.rollout. Your generate "
                f"or rollout function must await {HOOKS[GENERATE]} for those that should."
            )

    def _freeze_probe(self, groups: list[Any]) -> None:
        """Makes these prompts the probe, if it is not frozen. A forced call keeps its grammar."""
        firsts = [next(samples.flattened(group)) for group in groups]
        prompts = [s.tokens[: len(s.tokens) - s.response_length] for s in firsts]
        grammar = {}
        if self.settings.rollout.forces_a_call:
            turn = next(samples.turn_spans(firsts[0]), None)
            grammar = turn.constraint.request if turn and turn.constraint else {}
        self._monitor.fleet.freeze_probe(prompts, grammar)

    def _log(self, groups: list[Any], traffic: Traffic) -> dict[str, float]:
        rollout_id, reward_key = self._rollout_id, self.args.reward_key
        measured: Metrics = {
            STEP_KEY: self._step(rollout_id),
            **(self._trainer.take_metrics() if self._trainer else {}),
            **self._draft_metrics(rollout_id),
            "sync/target_verified_at": self._targets.verified_at,
            "sync/mtp_verified_at": self._mtp.verified_at,
            "time/rollout_s": traffic.rollout_s,
            "time/checks_s": self._checks_s,
        }
        with self._monitor.tolerating("the samples' metrics"):
            measured |= samples.sample_metrics(groups, reward_key, traffic.rollout_s)
        rows = (samples.episode_row(sample, reward_key) for sample in samples.flattened(groups))
        traffic.matched_targets = self._targets.take_matched()
        return self._monitor.end_step(traffic, self._monitor.fleet.draft_steps, measured, rows)

    def finish(self, rollout_id: int, output: Any) -> Any:
        """Sends sample metadata to the trainer, logs the metrics, and adds them to `output`."""
        started = time.perf_counter()
        output, rollout_s = framework.train_output(self.args, output), self._generation_seconds()
        groups = framework.groups_in(self.args, output)
        if has_failures := any(map(samples.has_failed, samples.flattened(groups))):
            samples.neutralise_failed_rewards(groups)
        trained = branches.expanded(groups) if self.settings.agent else groups
        finished = list(samples.flattened(trained))
        self._fix_spec_info(finished)
        if rollout_id == self._first_rollout_id:
            self._warn_of_unused_tools(finished)
        counts = self._live_counts(finished)
        live = AcceptCounts.total(counts.values())
        self._targets.observe_traffic(rollout_id, live)
        self._talk_to_trainer()
        self._monitor.announce(self._targets.alarms + self._mtp.alarms)
        if self._trainer:
            self._trainer.observe_traffic(rollout_id, live)
            self._send_metadata(finished)
        self._check_policy(finished)
        if not self.engines.is_disaggregated:
            with self._monitor.tolerating("the probe's prompts"):
                self._freeze_probe(groups)
        traffic = self._traffic(counts, rollout_s)
        traffic.engines = [*run_sync(self.engines.handshakes(self.engines.serving)).values()]
        self._monitor.fleet.schedule.observe(traffic)
        self._send_draft_use(traffic)
        self._checks_s += time.perf_counter() - started
        traffic.overhead_s = self._checks_s + (self._trainer.take_hook_s() if self._trainer else 0)
        row = self._log(groups, traffic)
        self._checks_s, self.grammar_failures = 0.0, {}
        if self._run and rollout_id + 1 == getattr(self.args, "num_rollout", None):
            self._run.log_ending()  # slime has no later hook
        self._enforce()
        metrics = row | (output.metrics or {})
        has_changed = has_failures or self.settings.agent
        return framework.amended(self.args, output, trained if has_changed else None, metrics)
