# The quickstart, for long enough to learn, and with a better draft. The last 64 prompts are held out.
base: ../specroll/quickstart/config.yaml
steps: 20

data:
  prompts: ../specroll/quickstart/prompts.jsonl@[:192]

engine:
  adaptive_steps: true
  draft_steps: 7

draft:
  distill_episodes: 224
  distill_updates: 500
  distill_learning_rate: 1.0e-3
  buffer_mb: 1024

train:
  micro_batch: 16
  only_train: []
