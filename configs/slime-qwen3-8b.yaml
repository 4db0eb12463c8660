# For `specroll slime-run`. Without draft.path, the run learns a draft from its own rollouts.
specroll:
  model: /root/Qwen3-8B
  draft:
    # From `specroll draft convert SRC --model /root/Qwen3-8B --out /root/Qwen3-8B-eagle3`.
    path: /root/Qwen3-8B-eagle3
  engine:
    draft_steps: 3
    max_running_requests: 128
