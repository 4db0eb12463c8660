# Free-form reasoning at temperature 1, with no grammar. Sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
steps: 20

data:
  prompts: reasoning.py:problems@[:480]  # 80 problems, with 6 variants each
  prompts_per_step: 2

task:
  reward: reasoning.py:reward

engine:
  draft_steps: 7

rollout:
  samples_per_prompt: 4
  max_response_tokens: 512
  on_reward_error: fail-episode
  reward_timeout_s: 60
  preamble:
    - role: system
      content: Solve the problem step by step, and end with "The answer is" and the number.

draft:
  vocab_size: 4096
  distill_episodes: 360
  distill_updates: 800
  distill_learning_rate: 1.5e-3
  learning_rate: 3.0e-4
  buffer_mb: 2048

monitor:  # a short probe, since the default one is slow on two cores
  probe_prompts: 1
  probe_tokens: 12
  probe_context: 128

checkpoint:
  every: 20
  keep: 1

train:
  learning_rate: 1.0e-5
  micro_batch: 2
  only_train: ['layers\.2[2-9]\.']  # the last 8 of 30 layers, to save time and memory
