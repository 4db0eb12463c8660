model: /tmp/format-1-later/model
steps: 2
seed: 0
data:
  prompts: /tmp/format-1-later/prompts.jsonl
  input_key: null
  label_key: label
  metadata_key: metadata
  tool_key: tools
  prompts_per_step: 1
task:
  tools:
  - /tmp/format-1-later/task.py:add
  reward: /tmp/format-1-later/task.py:reward
  environment: null
  group_reward: null
eval:
  prompts: {}
  every: 10
  rollout: {}
engine:
  draft_steps: 3
  draft_topk: 1
  draft_tokens: null
  rejection_sampling: false
  count: 1
  device: cpu
  tensor_parallel: 1
  adaptive_steps: false
  offload: false
  ray_address: null
  listen: loopback
  flags: []
sync:
  transport: null
  bucket_mb: 256
  deadline_s: 300.0
  converter: null
  delta: false
  keep_staged: true
rollout:
  samples_per_prompt: 2
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  preamble: []
  chat_template_kwargs: {}
  call_format: auto
  tool_choice: required
  parallel_calls: false
  answer_schema: null
  reasoning: required
  boundary: tag
  max_reasoning_chars: 30
  max_turns: 2
  max_response_tokens: 128
  max_context_tokens: null
  max_tool_output_chars: 8000
  tool_timeout_s: 30.0
  tool_concurrency: 64
  environment_timeout_s: 600.0
  on_reward_error: raise
  reward_timeout_s: null
  reward_concurrency: 64
  max_staleness: 0
  episodes_per_engine: 256
  request_timeout_s: 3600.0
  retries: 3
  workers: 0
draft:
  learning_rate: 5.0e-05
  time_share: 1000.0
  payback_iterations: 20
  max_updates: 2
  good_acceptance: 1.0
  min_coverage: 0.98
  buffer_mb: 4096
  kind: eagle3
  path: /tmp/format-1-later/draft
  vocab_size: 32000
  distill_episodes: 1024
  distill_updates: 2000
  distill_learning_rate: 0.0005
  train_during_rollout: false
train:
  learning_rate: 0.0001
  micro_batch: 8
  max_tokens_per_gpu: 16384
  fsdp_dtype: auto
  share_prefixes: false
  gradient_checkpointing: false
  only_train: []
checkpoint:
  every: 1
  keep: 1
monitor:
  on_alarm: warn
  probe_prompts: 4
  probe_tokens: 32
  probe_context: 2048
  probe_with_grammar: true
  max_logprob_gap: null
wandb:
  project: specroll
  name: null
  mode: auto
  tables_every: 10
