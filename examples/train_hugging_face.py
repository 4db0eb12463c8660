"""A policy-gradient loop on a Hugging Face model. The marked lines are what specroll adds.

python examples/train_hugging_face.py specroll/quickstart/config.yaml [ENGINE_URL...]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from specroll import Session, load_config, read_prompts  # +
from specroll.quickstart.task import calculator, reward

config = load_config(sys.argv[1])  # +
prompts = read_prompts(config.data.prompts)  # +
model = AutoModelForCausalLM.from_pretrained(
    config.model, revision=config.revision, dtype="float32"
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

options = {"tools": [calculator], "reward": reward, "engines": sys.argv[2:] or None}  # +
with Session(config, policy=model, **options) as session:  # +
    for step in range(config.steps):
        batch = session.rollout(prompts[4 * step : 4 * step + 4])  # +
        with session.capture(batch):  # +
            for part in batch.split(8):  # +
                log_probs = part.log_probs(model(**part.inputs).logits)  # +
                (-(log_probs * part.advantages).sum() / batch.sampled_tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step, session.sync()["spec/accept_length"])  # +
