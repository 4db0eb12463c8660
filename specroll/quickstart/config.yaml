# What `specroll train` runs with no config. Sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
steps: 5

data:
  prompts: prompts.jsonl  # synthetic, from eight sentence templates
  prompts_per_step: 4

task:
  tools: [task.py:calculator]
  reward: task.py:reward

engine:
  adaptive_steps: false  # so that every accept length is out of 4
  # In one larger batch, every request would compute the examples below for itself.
  flags: [--max-prefill-tokens, 512]

sync:
  keep_staged: false  # to save memory

rollout:
  samples_per_prompt: 4
  tool_choice: required
  parallel_calls: false
  reasoning: required
  max_reasoning_chars: 80
  max_turns: 2
  max_response_tokens: 120
  on_reward_error: fail-episode
  reward_timeout_s: 60
  # This model was not trained to call tools, so it gets worked examples.
  preamble:
    - role: system
      content: Solve each problem with the calculator.
    - role: user
      content: A jar has 45 beads and 18 are lost. How many beads are left?
    - role: assistant
      content: |-
        <think>I need to subtract 18 from 45.</think>

        <tool_call>
        {"name": "calculator", "arguments": {"expression": "45 - 18"}}
        </tool_call>
    - role: tool
      content: "27"
    - role: assistant
      content: The answer is 27.
    - role: user
      content: There are 6 rows with 14 seats in each. How many seats are there?
    - role: assistant
      content: |-
        <think>I need to multiply 6 by 14.</think>

        <tool_call>
        {"name": "calculator", "arguments": {"expression": "6 * 14"}}
        </tool_call>
    - role: tool
      content: "84"
    - role: assistant
      content: The answer is 84.
    - role: user
      content: 72 plums are split equally into 8 bowls. How many are in each bowl?
    - role: assistant
      content: |-
        <think>I need to divide 72 by 8.</think>

        <tool_call>
        {"name": "calculator", "arguments": {"expression": "72 / 8"}}
        </tool_call>
    - role: tool
      content: "9"
    - role: assistant
      content: The answer is 9.
    - role: user
      content: A pond has 23 ducks and 39 more arrive. How many ducks are there now?
    - role: assistant
      content: |-
        <think>I need to add 23 and 39.</think>

        <tool_call>
        {"name": "calculator", "arguments": {"expression": "23 + 39"}}
        </tool_call>
    - role: tool
      content: "62"
    - role: assistant
      content: The answer is 62.

draft:
  vocab_size: 2048
  distill_episodes: 32
  distill_updates: 100
  distill_learning_rate: 2.0e-3
  learning_rate: 3.0e-4
  buffer_mb: 256

monitor:  # a short probe, since the default one is slow on two cores
  probe_prompts: 1
  probe_tokens: 12
  probe_context: 128
  probe_with_grammar: false

checkpoint:
  every: 5  # and when the run is interrupted
  keep: 1  # each holds the whole model

train:
  learning_rate: 1.0e-5
  micro_batch: 8
  only_train: ['layers\.2[2-9]\.']  # the last 8 of 30 layers, to save time and memory
  share_prefixes: true  # the examples above are computed once per forward pass
