"""Agents for the tiny models' task, which talk only to the endpoint."""

import json

import httpx
import openai

from rollout.tools import Tool
from tests.support import task

ADD = Tool.of(task.add).definition


def client(base_url, **options):
    http = httpx.Client(trust_env=False, verify=False)  # no proxy, and no certificates to load
    return openai.OpenAI(base_url=base_url, api_key="any", http_client=http, **options)


def ask(base_url, messages, **options):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    with client(base_url) as own:
        return own.chat.completions.create(model="any", messages=messages, **options)


def respelt(message):
    """An assistant's message as a careless client sends it back."""
    calls = [call.model_dump() for call in message.tool_calls or ()]
    for call in calls:
        arguments = json.loads(call["function"]["arguments"])
        call["function"]["arguments"] = json.dumps(dict(reversed(arguments.items())), indent=1)
    return {"role": "assistant", "content": message.content, "tool_calls": calls or None}


def result_of(call):
    total = task.add(**json.loads(call.function.arguments))
    return {"role": "tool", "tool_call_id": call.id, "content": str(total)}


def solve(base_url, messages):
    """Returns the answer, and the number of tokens that it took."""
    tokens, choice = 0, "required"
    while True:
        reply = ask(base_url, messages, tools=[ADD], tool_choice=choice, max_tokens=100)
        message, tokens = reply.choices[0].message, tokens + reply.usage.completion_tokens
        if not message.tool_calls:
            return message.content, tokens
        messages = [*messages, respelt(message), *map(result_of, message.tool_calls)]
        choice = "none"


def delegating(prompt, base_url):
    """Leaves a second question to a sub-agent. Its reward differs within nearly every group."""
    answer, own = solve(base_url, prompt.messages)
    _, other = solve(base_url, [{"role": "user", "content": "What is 7 plus 2?"}])
    return {"reward": (prompt.label in answer) - (own + other) / 100, "tokens": own + other}


def brief(prompt, base_url):
    """Has one to three short sequences, and leaves the reward to others."""
    for _ in range(1 + int(prompt.label) % 3):
        ask(base_url, prompt.messages, tools=[ADD], tool_choice="required", max_tokens=6)
