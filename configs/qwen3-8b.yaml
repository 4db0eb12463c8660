# For a Session in your own training script. docs/gpu.md has the steps and the memory that they need.
model: Qwen/Qwen3-8B
draft:
  path: /root/Qwen3-8B-eagle3  # from `specroll draft convert` or `specroll draft train`
rollout:
  max_response_tokens: 8192
