# An environment with state and user turns, and a held-out set. Sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
steps: 20

data:
  prompts: shop.py:orders@[:96]
  prompts_per_step: 4

task:
  environment: shop.py:Shop

eval:
  prompts:
    held_out: shop.py:orders@[96:]
  every: 10
  rollout: {samples_per_prompt: 1}

engine:
  flags: [--max-prefill-tokens, 512]

rollout:
  samples_per_prompt: 4
  tool_choice: required
  parallel_calls: false
  reasoning: none
  max_turns: 4
  max_response_tokens: 160
  on_reward_error: fail-episode
  reward_timeout_s: 60
  # This model was not trained to call tools, so it gets a worked example.
  preamble:
    - {role: system, content: Add what the customer asks for to the basket.}
    - {role: user, content: I want seven figs.}
    - role: assistant
      content: |-
        <tool_call>
        {"name": "add", "arguments": {"item": "figs", "count": 7}}
        </tool_call>
    - {role: tool, content: ok}
    - {role: assistant, content: Done.}
    - {role: user, content: Then ten nuts.}
    - role: assistant
      content: |-
        <tool_call>
        {"name": "add", "arguments": {"item": "nuts", "count": 10}}
        </tool_call>
    - {role: tool, content: ok}
    - {role: assistant, content: Done.}

draft:
  kind: none  # the run is too short to pay for distilling one

checkpoint:
  every: 10
  keep: 1

train:
  learning_rate: 2.0e-5
  only_train: ['layers\.2[2-9]\.']  # the last 8 of 30 layers, to save time and memory
  share_prefixes: true
