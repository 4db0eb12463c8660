"""OpenAI's chat completions: the request, the reply, its chunks and the errors."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from aiohttp import web
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from rollout.grammar.calls import Call
from sglang_bridge.secrets import masked

MODEL = "policy"
"""The name in the list of models. A request may give any."""
CONTEXT_EXCEEDED = "context_length_exceeded"
LIMIT_REACHED = "episode_limit_reached"


class ApiError(Exception):
    """An error that the client gets in OpenAI's form."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(masked(message, 1000))
        self.code, self.status = code, status

    def response(self) -> web.Response:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        # The turn has had its retries on the engines already.
        headers = {"x-should-retry": "false"}
        return web.json_response({"error": error}, status=self.status, headers=headers)


def ended() -> ApiError:
    return ApiError("No episode is under way at this URL.", "episode_ended", 404)


def too_long(context: int, tokens: int = 0) -> ApiError:
    """Agents know this error by its first words as well as by its code, and then compact."""
    return ApiError(
        f"This model's maximum context length is {context} tokens. However, your messages resulted "
        f"in {tokens or 'more'} tokens. Please reduce the length of the messages.",
        CONTEXT_EXCEEDED,
    )


class _Function(BaseModel):
    name: str


class _NamedChoice(BaseModel):
    function: _Function


class _Schema(BaseModel):
    given: dict[str, Any] = Field(default={}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel, extra="allow"):
    """The body of a request. Fields that change nothing here are kept in `model_extra`."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    model: str = MODEL
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    stop: Annotated[list[str], Field(max_length=32, fail_fast=True)] | str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ApiError(
                f"{first['loc'][0] if first['loc'] else 'Body'}: {first['msg']}"
            ) from None
        if (request.model_extra or {}).get("functions"):
            raise ApiError("`functions` is deprecated. Send them as `tools`.")
        return request

    @property
    def choice(self) -> str | None:
        """The tool choice, spelt as in `rollout.tool_choice`."""
        given = self.tool_choice
        return given.function.name if isinstance(given, _NamedChoice) else given

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        given = self.response_format
        if given is None or given.type == "text":
            return None
        return given.json_schema.given or {"type": "object"}


def stop_strings(given: Sequence[str] | str | None) -> list[str]:
    return list(filter(None, [given] if isinstance(given, str) else given or ()))


@dataclass(frozen=True)
class Completion:
    """One turn of the model, as the client gets it."""

    content: str
    reasoning: str
    calls: dict[str, Call]
    """By the id that the client sees."""
    is_cut: bool
    prompt_tokens: int
    tokens: int

    @property
    def finish_reason(self) -> str:
        return "length" if self.is_cut else "tool_calls" if self.calls else "stop"

    @property
    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        message["content"] = self.content
        if self.calls:
            message["content"] = self.content or None
            message["tool_calls"] = [
                {
                    "id": given_id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(values, ensure_ascii=False)},
                }
                for given_id, (name, values, _) in self.calls.items()
            ]
        return message


def _deltas(completions: Sequence[Completion]) -> Iterator[dict[str, Any]]:
    for index, completion in enumerate(completions):
        message = completion.message
        # One kind of thing in each chunk, since some clients read only one.
        deltas = [{key: text} for key, text in message.items() if key != "tool_calls"]
        for number, call in enumerate(message.get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": number, **call}]})
        for delta in deltas:
            yield {"index": index, "delta": delta, "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": completion.finish_reason}


def reply_to(request: ChatRequest, completions: Sequence[Completion]) -> web.Response:
    """Returns the response. A stream comes all at once, since only a whole turn is audited."""
    prompt, sampled = completions[0].prompt_tokens, sum(one.tokens for one in completions)
    usage = {"prompt_tokens": prompt, "completion_tokens": sampled}
    usage["total_tokens"] = prompt + sampled
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
    head["model"] = request.model
    if not request.stream:
        choices = [
            {"index": n, "message": c.message, "finish_reason": c.finish_reason, "logprobs": None}
            for n, c in enumerate(completions)
        ]
        body = {"object": "chat.completion", "choices": choices, "usage": usage}
        return web.json_response(head | body)
    head["object"] = "chat.completion.chunk"
    chunks = [{**head, "choices": [choice]} for choice in _deltas(completions)]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({**head, "choices": [], "usage": usage})
    events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return web.Response(text=events, content_type="text/event-stream")


def other_route(method: str, route: str) -> web.Response:
    """Answers a request for anything but a chat completion."""
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "specroll"}
    if method == "GET" and route == "v1/models":
        return web.json_response({"object": "list", "data": [model]})
    if method == "GET" and route.startswith("v1/models/"):
        return web.json_response(model | {"id": route.removeprefix("v1/models/")})
    raise ApiError(
        f"There is no {method} /{route:.80}. Have the client use chat completions.",
        "not_found",
        404,
    )
