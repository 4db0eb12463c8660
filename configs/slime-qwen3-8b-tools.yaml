# As slime-qwen3-8b.yaml, with multi-turn calls to a calculator.
specroll:
  model: /root/Qwen3-8B
  draft:
    path: /root/Qwen3-8B-eagle3
  engine:
    max_running_requests: 128
  tools: [specroll.quickstart.task:calculator]
  rollout:
    max_turns: 8
