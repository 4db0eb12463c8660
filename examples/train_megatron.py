"""A policy-gradient loop on megatron-core, at TP 2 on CPU. The marked lines are what specroll adds.

    torchrun --nproc-per-node 2 examples/train_megatron.py CONFIG [ENGINE_URL...]

CONFIG needs a `draft.path`, and a model with an even number of key heads.
"""

import sys

import torch
import torch.distributed as dist
from megatron_on_cpu import load_model, sum_replicated_gradients

from specroll import Session, load_config, read_prompts  # +
from specroll.quickstart.task import calculator, reward

if not dist.is_initialized():
    dist.init_process_group("gloo")
config = load_config(sys.argv[1])  # +
prompts = read_prompts(config.data.prompts)  # +
model = load_model(config.model, tensor_parallel_size=2, revision=config.revision)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

options = {"tools": [calculator], "reward": reward, "engines": sys.argv[2:] or None}  # +
with Session(config, policy=[model], **options) as session:  # +
    for step in range(config.steps):
        batch = session.rollout(prompts[4 * step : 4 * step + 4])  # +
        with session.capture(batch):  # +
            for part in batch.split(8):  # +
                log_probs = part.log_probs(model(**part.inputs))  # +
                (-(log_probs * part.advantages).sum() / batch.sampled_tokens).backward()
        sum_replicated_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        metrics = session.sync()  # +
        if dist.get_rank() == 0:
            print(step, metrics["spec/accept_length"])
