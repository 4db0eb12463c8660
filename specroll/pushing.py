"""`specroll push`: a verified sync of checkpoints into running engines."""

import asyncio
from collections.abc import Sequence

from draft import Draft
from specroll import ConfigError, EngineError
from specroll.hub import local_folder
from weight_sync import WeightSync


def push_checkpoints(urls: Sequence[str], model: str | None, draft: str | None) -> bool:
    """Prints a verdict per engine, and returns whether none failed."""
    if model is None and draft is None:
        raise ConfigError("There is nothing to push. Give --model, --draft or both.")
    for url in urls:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"{url} is not a URL. Write it like http://127.0.0.1:30000.")
    target = local_folder(model) if model is not None else None
    loaded = Draft.load(local_folder(draft)) if draft is not None else None
    succeeded = True
    for url in dict.fromkeys(urls):  # in turn, so that the others serve on and outlive a failure
        try:
            (report,) = asyncio.run(WeightSync([url]).sync(target=target, draft=loaded))
            print(f"{url} {report.verdict} (paused for {report.pause_s:.2f} s)")
        except EngineError as error:
            print(f"{url} failed: {error}")
            succeeded = False
    return succeeded
