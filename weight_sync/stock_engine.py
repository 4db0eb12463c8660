"""What is known of an engine without the plugin: its flags, and the files that it started from."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from huggingface_hub import snapshot_download

from draft import Draft, DraftError
from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, MissingRouteError
from sglang_bridge.protocol import Layout, Served, Shard
from sglang_bridge.tensors import Tensors, dtype_name
from weight_sync.sources.conform import conform
from weight_sync.sources.named import read_folder
from weight_sync.transports.sender import engine_host

INSTALL = "Install specroll beside SGLang, and restart the engine."


def shapes_only(tensors: Tensors) -> Layout:
    """Empty slices, since there are no digests to compare."""
    shards = [
        Shard(
            name=name, full_shape=tuple(t.shape), dtype=dtype_name(t.dtype), dim=0, start=0, stop=0
        )
        for name, t in tensors.items()
        if t.ndim
    ]
    return Layout(
        shards=shards, opaque={n: dtype_name(t.dtype) for n, t in tensors.items() if not t.ndim}
    )


@dataclass(frozen=True)
class StockEngine:
    url: str
    flags: dict[str, Any]
    traits: versions.Traits
    architecture: str

    @classmethod
    async def inspect(cls, client: EngineClient) -> "StockEngine":
        try:
            flags = await client.get("server_info")
        except MissingRouteError:
            flags = await client.get("get_server_info")  # its name in versions that we refuse
        if not isinstance(flags, dict) or "tp_size" not in flags:
            raise EngineError(
                f"{client.url} is no SGLang engine. Give an engine's URL, not a router's."
            )
        traits = versions.of_engine(client.url, str(flags.get("version")))
        architectures = (await client.get("model_info"))["architectures"] or [""]
        return cls(client.url, flags, traits, architectures[0])

    def refusal(self, what: str) -> EngineError:
        return EngineError(f"{self.url} runs without the specroll plugin, so {what}. {INSTALL}")

    def is_on_this_host(self) -> bool:
        """Only an address of our own can be bound."""
        with suppress(OSError), socket.create_server((engine_host(self.url), 0)):
            return True
        return False

    def target(self) -> tuple[Served, Layout]:
        """From its checkpoint. Stock SGLang would pad, cut or skip what doesn't fit."""
        name = self.flags["model_path"]
        try:
            folder = Path(
                name if Path(name).is_dir() else snapshot_download(name, local_files_only=True)
            )
            config = json.loads((folder / "config.json").read_bytes())
            served = Served(
                architecture=self.architecture,
                vocab_size=(config.get("text_config") or config)["vocab_size"],
                tied=bool(config.get("tie_word_embeddings")),
            )
            return served, shapes_only(dict(conform(read_folder(folder).items(), served)))
        except (OSError, ValueError, KeyError):
            raise self.refusal(
                f"only {name}, which cannot be read here, tells its shapes"
            ) from None

    def _started_at(self) -> float | None:
        port = urlsplit(self.url).port
        with suppress(psutil.Error):
            for found in psutil.net_connections("tcp") if self.is_on_this_host() else ():
                if found.status == psutil.CONN_LISTEN and found.pid and found.laddr[1:] == (port,):
                    return psutil.Process(found.pid).create_time()
        return None

    def draft(self) -> Draft:
        """The one that it started with, whose map it keeps for life."""
        if self.flags["speculative_algorithm"] != "EAGLE3":
            raise EngineError(f"{self.url} has no EAGLE3 draft. Restart it with one of this shape.")
        if not self.traits.has_update_sessions:
            raise self.refusal("this SGLang cannot address its draft alone")
        folder, started = Path(self.flags["speculative_draft_model_path"]), self._started_at()
        with suppress(OSError, DraftError):
            # A process's start time is known to about a second.
            if started and all(file.stat().st_ctime < started + 1 for file in folder.iterdir()):
                return Draft.load(folder)
        raise self.refusal(
            f"its vocabulary map is unknown: that takes an engine on this host, and {folder} "
            "unchanged since it started"
        )
