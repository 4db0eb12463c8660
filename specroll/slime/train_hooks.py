"""The work done in each of slime's train actors, before the first step of an iteration.

That is the only hook at which the model is on the GPU and every rank is present.
"""

import time
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from draft import Features, MegatronTarget
from draft.capture.megatron import SequenceStates
from draft.drafting import Drafting
from draft.training.schedule import DraftUse
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.weights.tensors import dtype_named
from specroll.console import note
from specroll.errors import HealthError
from specroll.monitor.alarms import tolerating
from specroll.slime import draft_store, shared_store, stopping
from specroll.slime.conflicts import has_other_layout
from specroll.slime.logit_masks import sampled_under
from specroll.slime.score_hook import ScoreHook
from specroll.slime.settings import SlimeSettings, trains_draft
from specroll.slime.shared_store import FleetInfo, SampleMetadata, TargetStatus, TrainerReport
from specroll.slime.trainer_digests import TrainerDigests
from specroll.trainer.draft_learner import CAPTURED_KEY, DraftLearner
from specroll.trainer.dropout import turn_off_dropout
from specroll.trainer.predict_accept import predicted_counts
from weight_sync.distributed import broadcast_from_rank0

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


def _fit_to_learn_from(sequences: Sequence[Tensor], is_cleared: bool) -> dict[int, SampleMetadata]:
    """Returns their metadata, by index. A suspect sample is fit once its target `is_cleared`."""
    metadata = shared_store.metadata_for(map(shared_store.key_of, sequences))
    return {
        index: known
        for index, known in enumerate(metadata)
        if known and known.spans and (is_cleared or not known.is_suspect)
    }


class _DraftExchange:
    """Feeds slime's samples to a `DraftLearner`, and publishes its drafts for the engines.

    The leading rank of each data-parallel replica has one.
    """

    def __init__(
        self, args: Namespace, settings: SlimeSettings, target: MegatronTarget, fleet: FleetInfo
    ) -> None:
        newest = shared_store.DRAFT.get()
        assert newest
        self._args, self._target = args, target
        self._served_dtype = dtype_named(fleet.draft_dtype or "float32")
        self._published = deque([newest.draft], maxlen=_DRAFTS_KEPT)
        self.learner = DraftLearner(
            newest.draft,
            target,
            settings.draft,
            temperature=args.rollout_temperature,
            group=target.group,
            folder=draft_store.resume_folder(args),
            peak_rate=settings.draft.learning_rate if settings.draft.untrained else None,
        )
        self.has_updated = False
        self.learner.start(fleet.drafting or Drafting())

    def _compare(
        self, seen: list[tuple[Features, SampleMetadata]], trainer_report: TrainerReport
    ) -> None:
        """Adds the expected and measured accept counts of a few episodes to the report.

        The accepted draft tokens are the sampled ones, so the verify steps of a finished episode
        can be predicted: on average under rejection sampling, and otherwise exactly, but for near
        ties. Those can turn, since the policy's embedding has taken a step since the rollout.

        Under adaptive steps only the first draft token's fate is predicted, which every step has.
        Lookup would hide a dead network, so the engines count that token for the network alone.
        """
        drafting, temperature = self.learner.drafting, self._args.rollout_temperature
        steps_vary = getattr(self._args, "sglang_speculative_adaptive", False)
        for draft in reversed(self._published):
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
                predict = partial(predicted_counts, features, self._target, draft)
                if steps_vary or drafting.lookup:
                    one_step = replace(drafting, steps=1, draft_tokens=None)
                    as_counted = None if drafting.lookup else temperature
                    trainer_report.expected_first = predict(one_step, as_counted)
                if not steps_vary:
                    trainer_report.expected = expected = predict(drafting, temperature)
                    tokens = expected.verify_steps + expected.accepted
                    steps = sum(n for _, n in comparable)
                    trainer_report.measured = AcceptCounts(steps, max(0, tokens - steps))
                return

    def learn(
        self,
        sequences: Sequence[SequenceStates],
        status: TargetStatus,
        trainer_report: TrainerReport,
    ) -> None:
        """Trains the draft on the last iteration's sequences, and publishes any new version."""
        data_step, is_first = trainer_report.rollout_id - 1, dist.get_rank() == 0
        is_cleared = data_step in status.matched_rollouts
        skipped, self._target.skipped = self._target.skipped, []
        seen, started = [], time.perf_counter()
        for index, known in _fit_to_learn_from([s.tokens for s in sequences], is_cleared).items():
            states = sequences[index]
            positions, masks = sampled_under(self._args.hf_checkpoint, states.tokens, known.spans)
            seen.append((states.features(positions, masks), known))
        if is_first:
            with tolerating("the expected accept length", trainer_report.alarms.append):
                self._compare(seen, trainer_report)

        self.learner.keep([features for features, _ in seen])
        for index, known in _fit_to_learn_from(skipped, is_cleared).items():
            for span in known.spans:
                self.learner.skip(skipped[index][span.start : span.stop])
        sampled = torch.cat([torch.zeros(0).long(), *(f.tokens[f.sampled] for f, _ in seen)])
        self.learner.upkeep_s += time.perf_counter() - started
        trainer_report.metrics = self.learner.update(sampled, data_step)
        self.has_updated = True
        if sequences and not (seen or is_cleared):
            # Suspect samples are left out on purpose, and have an alarm of their own.
            trainer_report.metrics[CAPTURED_KEY] = None

        draft = self.learner.draft
        if is_first and draft.version != self._published[-1].version:
            started = time.perf_counter()
            weights = {name: t.to(self._served_dtype) for name, t in draft.weights.items()}
            self._published.append(replace(draft, weights=weights))
            shared_store.publish_draft(self._published[-1], data_step)
            self.learner.upkeep_s += time.perf_counter() - started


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
        self._drafts: _DraftExchange | None = None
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
        config = shared_store.DRAFT_SHAPE.get()
        assert config
        target = MegatronTarget(self._model, config)
        if target.is_leader:
            self._drafts = _DraftExchange(self._args, self._settings, target, fleet)
        return target

    def _skip(self, report: TrainerReport, *, has_heard: bool) -> None:
        self._captured = None
        if dist.get_rank() == 0:
            reason = "the rollout hook has sent nothing, which it does with the next new rollout"
            if has_heard:
                reason = "no engine has answered through specroll's plugin"
            note(f"Iteration {report.rollout_id} trains no draft and verifies no target: {reason}.")
            shared_store.REPORTS.add(report)

    def _save_and_stop(self, reason: str, iteration: int) -> None:
        state = (self._model, self._optimizer, self._scheduler)
        learner = self._drafts.learner if self._drafts else None
        folder = stopping.save_trainer(self._args, iteration, state, learner)
        raise HealthError(f"{reason} Iteration {iteration} is saved, for --load {folder}.")

    def _has_skipped_its_steps(self) -> bool:
        """slime advances its schedule only after a step whose gradient is finite."""
        before = self._scheduled_steps
        self._scheduled_steps = getattr(self._scheduler, "num_steps", None)
        return before is not None and before == self._scheduled_steps

    def end_first_step(self) -> None:
        """Stops scoring tokens, since the weights are no longer the engines'."""
        self._first_step.close()

    def begin_iteration(self, rollout_id: int) -> None:
        """Trains on the last iteration's features, sends a report, and starts the next capture."""
        self.end_first_step()
        started = time.perf_counter()
        self._capture.close()  # the ranks now gather the last iteration's hidden states
        if self._drafts:
            self._drafts.learner.upkeep_s += time.perf_counter() - started
        if dist.get_rank() == 0 and not (self._target or shared_store.DRAFT_SHAPE.get()):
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
        if self._drafts:
            if self._captured is not None and status.is_trusted:
                self._drafts.learn(self._captured, status, trainer_report)
            if draft_store.is_saved_after(self._args, rollout_id):
                draft_store.save_draft(self._args, rollout_id, self._drafts.learner)
        self._compare(fleet, status, trainer_report)
        if dist.get_rank() == 0:
            trainer_report.seconds = time.perf_counter() - started
            shared_store.REPORTS.add(trainer_report)
        for channel, request in zip(shared_store.SCORE_CHANNELS, briefing.requests, strict=True):
            if request and not has_other_layout(self._args):
                hook = ScoreHook(channel, request, self._args, fleet.served.vocab_size)
                hook.install(self._model, self._first_step)
        if self._target:
            self._captured = self._start_capture(self._target, briefing.draft_use, rollout_id)

    def _start_capture(
        self, target: MegatronTarget, use: DraftUse | None, rollout_id: int
    ) -> list[SequenceStates]:
        """Returns the list for this iteration's sequences. It stays empty if no round is due."""
        is_due = True
        if self._drafts and use and self._drafts.has_updated:
            left = max(0, self._args.num_rollout - rollout_id - 1)
            is_due = self._drafts.learner.review(replace(use, iterations_left=left))
        if not broadcast_from_rank0(is_due):
            return []
        samples = self._args.rollout_batch_size * self._args.n_samples_per_prompt
        capture = target.capture(
            self._settings.draft.capture_bytes,
            training_only=True,
            sequences=-(-samples // target.group.size()),
        )
        return self._capture.enter_context(capture)
