# For eight 80 GB GPUs: four train under torchrun, and four run an engine each. It has never run.
# docs/gpu.md has the commands, and the memory that they need.
model: Qwen/Qwen3-8B

data:
  prompts_per_step: 32

engine:
  count: 4
  draft_steps: 7

rollout:
  max_response_tokens: 16000
  on_reward_error: fail-episode
  reward_timeout_s: 60

draft:
  path: /root/Qwen3-8B-eagle3  # from `specroll draft convert` or `specroll draft train`
  train_during_rollout: true

train:
  gradient_checkpointing: true

checkpoint:
  every: 20  # each takes 98 GB
