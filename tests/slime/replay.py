"""slime's order of hook calls and HTTP requests, on the ranks of a megatron-core trainer.

The first rank plays slime's driver and rollout manager too.
"""

import shutil
import uuid
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ray
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from safetensors.torch import save_file
from torch.nn.functional import pad

from draft.training.trainer import DraftTrainer
from examples.megatron_on_cpu import load_weights
from sglang_bridge.client import EngineClient
from sglang_bridge.protocol import TargetModelInfo
from specroll import HealthError
from specroll.slime import hooks, store_actor
from specroll.slime.samples import flattened
from tests.slime.launch import join_ray
from tests.support import megatron, megatron_training
from tests.support.engines import ADMIN_KEY
from tests.support.stock_client import StockClient
from weight_sync.sources import open_source


def build(tiny, **layout):
    source = tiny.load()
    (model,) = megatron.build(source.config, adapt=megatron_training.adapt, pp=1, **layout)
    load_weights(model, source)
    return model


def let_sound_drafts_tie():
    """One episode is held out, so a token would decide between two sound drafts.

    A tie is published, and a ruined draft still loses.
    """
    score = DraftTrainer.score

    def capped(*arguments):
        real = score(*arguments)
        return replace(real, accept_length=min(real.accept_length, 1.5))

    DraftTrainer.score = capped


def ruining_the_draft():
    update = DraftTrainer.update
    return mock.patch.object(DraftTrainer, "update", lambda self, data, _: update(self, data, 1.0))


def shared(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def log_probs(model, samples):
    """Packed and padded as slime does it. Returns this rank's sampled tokens', and the engine's."""
    group = parallel_state.get_context_parallel_group()

    def mine(values):
        padded = pad(torch.tensor(values), (0, -len(values) % (2 * group.size())))
        return megatron_training.zigzag(padded, group.rank(), group.size())

    def packed(of):
        return pad(torch.cat([mine(of(sample)) for sample in samples]), (0, 2))

    def shifted(sample, response):
        return [0] * (len(sample.tokens) - sample.response_length - 1) + response + [0]

    lengths = [0, *(len(mine(sample.tokens)) for sample in samples), 2]
    ends = (torch.tensor(lengths).cumsum(0) * group.size()).int()
    logits = model(
        input_ids=packed(lambda sample: sample.tokens)[None],
        position_ids=None,
        attention_mask=None,
        packed_seq_params=PackedSeqParams("thd", ends, ends, max_seqlen_q=256, max_seqlen_kv=256),
    )
    scores = gather_from_tensor_model_parallel_region(logits)[0].log_softmax(-1)
    assert (scores.exp() * scores).isfinite().all()  # slime's entropy
    own = packed(lambda sample: shifted(sample, sample.loss_mask)).bool()
    ours = scores.gather(1, packed(lambda sample: [*sample.tokens[1:], 0])[:, None])[:, 0]
    return ours[own], packed(lambda sample: shifted(sample, sample.rollout_log_probs))[own]


class Run:
    def __init__(self, tiny, args, layout):
        self.args, self.rows, self.gaps, self.version = args, [], [], 0
        self.is_first = dist.get_rank() == 0
        self.engine = StockClient(
            EngineClient(f"http://127.0.0.1:{args.sglang_router_port}", ADMIN_KEY), 1
        )
        self.model = build(tiny, **layout)
        let_sound_drafts_tie()
        hooks.init(args)
        dist.barrier()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-5)
        self.scheduler = SimpleNamespace(num_steps=0)

    def rollout(self, rollout_id):
        if not self.is_first:
            return shared(None)
        output = hooks.generate_rollout(self.args, rollout_id, None, evaluation=False)
        self.rows.append(output.metrics)
        return shared(list(flattened(output.samples)))

    def train(self, rollout_id, samples):
        hooks.before_log_prob(self.args, [self.model], "")
        with torch.no_grad():
            old, _ = log_probs(self.model, samples)
        hooks.before_train_step(
            self.args, rollout_id, 0, [self.model], self.optimizer, self.scheduler
        )
        new, engines = log_probs(self.model, samples)
        assert new.equal(old)  # so the first step's ratio is 1
        self.gaps.append(float((new.detach() - engines).abs().max()))
        (-new.sum()).backward()
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                continue
            if "q_layernorm" in name or "k_layernorm" in name:
                dist.all_reduce(
                    parameter.grad, group=parallel_state.get_tensor_model_parallel_group()
                )
            dist.all_reduce(parameter.grad, group=parallel_state.get_context_parallel_group())
        self.optimizer.step()
        self.scheduler.num_steps += 1
        self.optimizer.zero_grad()

    def update_weights(self, mode, spoil=False):
        served = TargetModelInfo(architecture="", vocab_size=333, tied=False)
        tensors = {name: t.clone() for name, t in open_source([self.model]).tensors(served)}
        self.version += 1
        if not self.is_first:
            return
        tensors["model.norm.weight"] *= 1.001 if spoil else 1
        if mode == "colocated":
            self.engine.post("release_memory_occupation", {})
            self.engine.post("resume_memory_occupation", {"tags": ["weights"]})
        if mode in ("disk", "delta"):  # a delta is applied to one folder, which is then loaded
            folder = Path(self.args.save, mode, str(self.version) if mode == "disk" else "")
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(self.args.hf_checkpoint, "config.json"), folder)
            save_file(tensors, folder / "model.safetensors")
            self.engine.from_disk(folder, str(self.version))
        else:
            send = self.engine.send_flattened if mode == "colocated" else self.engine.broadcast
            self.engine.in_buckets(send, tensors, str(self.version), 2**19)
        if mode == "colocated":
            self.engine.post("resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})


def train(cluster, tiny, args, layout, modes, ruined_round=None):
    """As slime's train.py, with each iteration's push in the mode that `modes` gives it."""
    join_ray(*cluster)
    run = Run(tiny, args, layout)
    # The prediction is made a step after the rollout, and a newer embedding could turn a near tie.
    run.model.embedding.requires_grad_(False)
    run.update_weights(modes[0])
    for rollout_id, mode in enumerate(modes):
        samples = run.rollout(rollout_id)
        with ruining_the_draft() if rollout_id == ruined_round else nullcontext():
            run.train(rollout_id, samples)
        run.update_weights(mode)
        if run.is_first and rollout_id == 3:
            hooks.generate_rollout(args, rollout_id, None, evaluation=True)
    return run.rows, run.gaps


def train_until_stopped(cluster, tiny, args, fault):
    """Returns how many rollouts were handed to a trainer with this fault, and the error."""
    join_ray(*cluster)
    run = Run(tiny, args, {"tp": 1})
    if fault == "misscale":
        run.model.output_layer.register_forward_hook(lambda _, __, out: (out[0] * 0.3, out[1]))
    try:
        for rollout_id in range(6):
            run.update_weights("disk")
            run.train(rollout_id, run.rollout(rollout_id))
            if fault == "skip_steps":
                run.scheduler.num_steps = 0
    except HealthError as error:
        return len(run.rows), str(error)
    return len(run.rows), "no error"


class RolloutManager:
    def attach(self, args):
        self.args = args

    def generate(self, rollout_id):
        output = hooks.generate_rollout(self.args, rollout_id, None, evaluation=False)
        return output.metrics, list(flattened(output.samples))


def job(cluster, tiny, args, iterations, replayed, is_last):
    """A job of slime 0.4.0's, from iteration 0. It returns its rows and its batches."""
    address, session = cluster
    join_ray(address, uuid.uuid4().hex)
    options = {"name": "manager", "namespace": session, "lifetime": "detached", "num_cpus": 0}
    manager = ray.remote(RolloutManager).options(**options, get_if_exists=True).remote()
    manager.attach.remote(args)
    run, batches = Run(tiny, args, {"tp": 1}), list(replayed)
    for rollout_id in range(iterations):
        run.update_weights("disk")
        if rollout_id == len(batches):
            row, samples = ray.get(manager.generate.remote(rollout_id))
            run.rows.append(row)
            batches.append(samples)
        run.train(rollout_id, batches[rollout_id])
    if is_last:
        ray.kill(manager)
        ray.kill(store_actor._actor(store_actor._router))
    return run.rows, batches


def train_async(cluster, tiny, args, layout, spoiled_push):
    """As slime 0.3.1's train_async.py: a rollout is made before the step on the one before it."""
    join_ray(*cluster)
    run = Run(tiny, args, layout)
    run.update_weights("broadcast")
    samples = run.rollout(0)
    for rollout_id in range(args.num_rollout):
        following = run.rollout(rollout_id + 1)
        run.train(rollout_id, samples)
        run.update_weights("broadcast", spoil=rollout_id == spoiled_push)
        samples = following
    return run.rows, run.gaps
