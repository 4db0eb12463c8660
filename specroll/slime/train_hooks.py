"""The work done in each of slime's train actors, before the first step of an iteration.

That is the only hook at which the model is on the GPU and every rank is present.
"""

from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from draft import Features, MegatronTarget, OnlineDraft
from draft.capture.megatron import SequenceStates
from draft.drafting import Drafting
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.weights.tensors import dtype_named
from specroll.console import note
from specroll.errors import HealthError
from specroll.monitor.alarms import tolerating
from specroll.monitor.logger import draft_update_metrics
from specroll.slime import draft_store, shared_store, stopping
from specroll.slime.conflicts import has_other_layout
from specroll.slime.gap_hook import GapHook
from specroll.slime.logit_masks import sampled_under
from specroll.slime.settings import SlimeSettings, trains_draft
from specroll.slime.shared_store import FleetInfo, SampleMetadata, TargetStatus, TrainerReport
from specroll.slime.trainer_digests import TrainerDigests
from specroll.trainer.dropout import turn_off_dropout
from specroll.trainer.predict_accept import predicted_counts

_PREDICTED_SEQUENCES = 4
# An engine's draft is up to two versions behind, in an asynchronous run.
_DRAFTS_KEPT = 3


def publish_starting_draft(args: Namespace, settings: SlimeSettings) -> None:
    """Publishes the resumed draft, or else the engines' launch draft, if the draft is trained."""
    if trains_draft(args, settings) and dist.get_rank() == 0:
        folder = draft_store.resume_folder(args)
        draft = draft_store.load_draft(args, folder) if folder else draft_store.launch_draft(args)
        draft.require_trainable()
        shared_store.publish_draft(draft)


class _DraftLearner:
    """Trains the draft, on the leading rank of each data-parallel replica."""

    def __init__(
        self, args: Namespace, settings: SlimeSettings, target: MegatronTarget, fleet: FleetInfo
    ) -> None:
        newest = shared_store.newest_draft()
        assert newest
        draft, drafting = newest.draft, fleet.drafting or Drafting()
        self._served_dtype = dtype_named(fleet.draft_dtype or "float32")
        self._args, self._target, self._drafting = args, target, drafting
        self._online = OnlineDraft(
            draft,
            target,
            settings.draft,
            drafting=drafting,
            temperature=args.rollout_temperature,
            group=target.group,
        )
        if folder := draft_store.resume_folder(args):
            self._online.resume(folder)
        self._published = deque([draft], maxlen=_DRAFTS_KEPT)

    def _features(
        self, sequences: Sequence[SequenceStates], is_cleared: bool
    ) -> list[tuple[Features, SampleMetadata]]:
        """Returns the features and metadata of each captured sequence that is fit to train on."""
        metadata = shared_store.metadata_for(
            shared_store.key_of(states.tokens) for states in sequences
        )
        return [
            (
                states.features(
                    *sampled_under(self._args.hf_checkpoint, states.tokens, known.spans)
                ),
                known,
            )
            for states, known in zip(sequences, metadata, strict=True)
            if known and known.spans and (is_cleared or not known.is_suspect)
        ]

    def _count_skipped(self, is_cleared: bool) -> None:
        """Counts the sampled tokens of the sequences that were not captured, for the vocabulary."""
        skipped = self._target.skipped
        metadata = shared_store.metadata_for(map(shared_store.key_of, skipped))
        for tokens, known in zip(skipped, metadata, strict=True):
            for span in known.spans if known and (is_cleared or not known.is_suspect) else ():
                self._online.count(tokens[span.start : span.stop])

    def _compare(
        self, seen: list[tuple[Features, SampleMetadata]], trainer_report: TrainerReport
    ) -> None:
        """Adds the expected and measured accept counts of a few episodes to the report.

        The accepted draft tokens are the sampled ones, so the verify steps of a finished episode
        can be predicted: on average under rejection sampling, and otherwise exactly, but for near
        ties. Those can turn, since the policy's embedding has taken a step since the rollout.

        Under adaptive steps only the first draft token's fate is predicted, which every step has.
        """
        steps_vary = bool(getattr(self._args, "sglang_speculative_adaptive", False))
        drafting = (
            replace(self._drafting, steps=1, draft_tokens=None) if steps_vary else self._drafting
        )
        trainer_report.is_first_draft_only = steps_vary
        for draft in self._published:
            comparable = [
                (features, known.verify_steps)
                for features, known in seen
                if known.draft_version == draft.version
                and known.verify_steps
                and features.positions is None  # a window's steps are not the episode's
                and features.is_finite
            ][:_PREDICTED_SEQUENCES]
            if comparable:
                features = [item for item, _ in comparable]
                expected = predicted_counts(
                    features, self._target, draft, drafting, self._args.rollout_temperature
                )
                tokens = expected.verify_steps + expected.accepted
                steps = sum(n for _, n in comparable)
                trainer_report.expected = expected
                trainer_report.measured = AcceptCounts(steps, max(0, tokens - steps))

    def learn(
        self,
        sequences: Sequence[SequenceStates],
        status: TargetStatus,
        trainer_report: TrainerReport,
    ) -> None:
        """Trains the draft on the last iteration's sequences, and publishes any new version."""
        is_cleared = trainer_report.rollout_id - 1 in status.matched_rollouts
        seen, is_first = self._features(sequences, is_cleared), dist.get_rank() == 0
        if is_first:
            with tolerating("the expected accept length", trainer_report.alarms.append):
                self._compare(seen, trainer_report)
        sampled = torch.cat([torch.zeros(0).long(), *(f.tokens[f.sampled] for f, _ in seen)])
        coverage = self._online.current.vocab.coverage(sampled) if len(sampled) else None
        self._online.observe(features for features, _ in seen)
        self._count_skipped(is_cleared)
        result = self._online.update(rollout_s=seen[-1][1].rollout_s if seen else None)
        if result.published and is_first:
            draft = self._online.current
            weights = {name: t.to(self._served_dtype) for name, t in draft.weights.items()}
            self._published.append(served := replace(draft, weights=weights))
            shared_store.publish_draft(served, trainer_report.rollout_id - 1)
        # Suspect samples are left out on purpose, and have an alarm of their own.
        captured = len(sampled) if seen or is_cleared or not sequences else None
        trainer_report.metrics |= draft_update_metrics(result, coverage, None, captured)

    def save(self, rollout_id: int) -> None:
        """Saves the draft beside slime's checkpoint of this iteration."""
        draft_store.save_draft(self._args, rollout_id, self._online, is_first=dist.get_rank() == 0)


class TrainHooks:
    """Captures hidden states, trains the draft and computes the target's digests in one actor."""

    def __init__(
        self,
        args: Namespace,
        settings: SlimeSettings,
        model: Sequence[Any],
        optimizer: Any,
        scheduler: Any,
    ) -> None:
        self._args = args
        self._settings = settings
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._has_trained = False
        self._scheduled_steps: int | None = None
        self._first_step = ExitStack()
        self._target: MegatronTarget | None = None
        self._learner: _DraftLearner | None = None
        self._capture = ExitStack()
        self._captured: list[SequenceStates] | None = None
        self._digests = TrainerDigests(args, settings, model)
        turn_off_dropout(model)

    def _compare(self, fleet: FleetInfo, status: TargetStatus, report: TrainerReport) -> None:
        """Adds digests to the report: of MTP layers after each push, and of the target if due."""
        every, rollout_id = self._settings.verify_target_every, report.rollout_id
        interval = getattr(self._args, "update_weights_interval", 1)
        if every and (rollout_id % interval == 0 or rollout_id == status.first_rollout_id):
            report.mtp_digests = self._digests.of_mtp(fleet)
            if not status.is_trusted or rollout_id % (every * interval) == 0:
                report.target_digests = self._digests.of_target(fleet)
        report.cannot_compare = "target" in self._digests.failed

    def _start_learning(self, fleet: FleetInfo) -> MegatronTarget:
        config = shared_store.draft_config()
        assert config
        target = MegatronTarget(self._model, config)
        if target.is_leader:
            self._learner = _DraftLearner(self._args, self._settings, target, fleet)
        return target

    def _skip(self, report: TrainerReport, *, has_heard: bool) -> None:
        self._captured = None
        if dist.get_rank() == 0:
            reason = (
                "no engine has answered through specroll's plugin"
                if has_heard
                else "the rollout hook has sent nothing, which it does with the next new rollout"
            )
            note(f"Iteration {report.rollout_id} trains no draft and verifies no target: {reason}.")
            shared_store.report(report)

    def _save_and_stop(self, reason: str, iteration: int) -> None:
        stopping.finish_earlier_save(self._args)
        with stopping.saving_aside(self._args) as folder:
            stopping.save_policy(
                self._args, iteration, self._model, self._optimizer, self._scheduler
            )
            if self._learner:
                self._learner.save(iteration)
        raise HealthError(f"{reason} Iteration {iteration} is saved, for --load {folder}.")

    def _has_skipped_its_steps(self) -> bool:
        """slime advances its schedule only after a step whose gradient is finite."""
        before = self._scheduled_steps
        self._scheduled_steps = getattr(self._scheduler, "num_steps", None)
        return before is not None and before == self._scheduled_steps

    def end_first_step(self) -> None:
        """Stops measuring the log-prob gap, since the weights are no longer the engines'."""
        self._first_step.close()

    def begin_iteration(self, rollout_id: int) -> None:
        """Trains on the last iteration's features, sends a report, and starts the next capture."""
        self.end_first_step()
        self._capture.close()  # the ranks now gather the last iteration's hidden states
        if dist.get_rank() == 0 and not (self._target or shared_store.draft_config()):
            publish_starting_draft(self._args, self._settings)  # the store has been replaced
        briefing = shared_store.briefing(rollout_id)
        fleet, status = briefing.fleet, briefing.status
        if briefing.stop and self._has_trained:  # or else it was meant for a job that has failed
            self._save_and_stop(briefing.stop, rollout_id - 1)
        self._has_trained = True
        trainer_report = TrainerReport(
            rollout_id,
            skipped_its_steps=self._has_skipped_its_steps(),
            needs_saving=stopping.needs_saving_after(self._args, rollout_id),
        )
        if fleet is None or status is None:
            self._skip(trainer_report, has_heard=status is not None)
            return
        if trains_draft(self._args, self._settings):
            self._target = self._target or self._start_learning(fleet)
        if self._learner:
            if self._captured is not None and status.is_trusted:
                self._learner.learn(self._captured, status, trainer_report)
            if draft_store.is_saved_after(self._args, rollout_id):
                self._learner.save(rollout_id)
        self._compare(fleet, status, trainer_report)
        if dist.get_rank() == 0:
            shared_store.report(trainer_report)
        if briefing.gap_request and not has_other_layout(self._args):
            temperature, vocab_size = self._args.rollout_temperature, fleet.served.vocab_size
            hook = GapHook(briefing.gap_request, temperature, vocab_size)
            hook.install(self._model, self._first_step)
        if self._target:
            samples = self._args.rollout_batch_size * self._args.n_samples_per_prompt
            capture = self._target.capture(
                self._settings.draft.capture_bytes,
                training_only=True,
                sequences=-(-samples // self._target.group.size()),
            )
            self._captured = self._capture.enter_context(capture)
