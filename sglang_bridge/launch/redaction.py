"""Hides an engine's admin key in SGLang's logs and replies. It runs inside an engine."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

_Send = Callable[[dict[str, Any]], Awaitable[None]]


def redact_logs(secret: str) -> None:
    """Hides `secret` in log records. Older versions of SGLang log all their arguments."""
    make_record = logging.getLogRecordFactory()

    def redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if isinstance(record.msg, str):
            record.msg = record.msg.replace(repr(secret), "<hidden>")
        return record

    logging.setLogRecordFactory(redacted)


class RedactServerInfo:
    """ASGI middleware that masks the admin key in `/server_info`, which anyone may call."""

    def __init__(self, app: Any, secret: str) -> None:
        self._app = app
        self._secret = secret.encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: _Send) -> None:
        async def send_redacted(message: dict[str, Any]) -> None:
            if body := message.get("body"):
                stars = b"*" * len(self._secret)  # the length has been sent already
                for before, after in ((b'"', b'"'), (b"-key ", b""), (b"-key=", b"")):
                    body = body.replace(before + self._secret + after, before + stars + after)
                message = message | {"body": body}
            await send(message)

        is_info = scope.get("path", "").endswith("server_info")
        await self._app(scope, receive, send_redacted if is_info else send)
