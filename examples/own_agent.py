"""An agent that knows only OpenAI's chat API. To train it on the quickstart's problems:

specroll train --set task.agent=examples/own_agent.py:agent
"""

import json

from openai import OpenAI

from specroll.quickstart.task import calculator

EXPRESSION = {"type": "string", "pattern": "^[0-9]{1,6} [-+*/] [1-9][0-9]{0,5}$"}
PARAMETERS = {
    "type": "object",
    "properties": {"expression": EXPRESSION},
    "required": ["expression"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": PARAMETERS}}]


def agent(prompt, base_url):
    messages = prompt.messages
    with OpenAI(base_url=base_url, api_key="unused") as client:
        while True:
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            message = reply.choices[0].message
            if not message.tool_calls:
                return float(message.content.rstrip(". \n").endswith(f" {prompt.label}"))
            messages.append(message)
            for call in message.tool_calls:
                result = calculator(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
