"""A client that knows nothing of specroll, and pushes as slime does."""

import asyncio
import base64
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from socket import create_server
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from sglang_bridge import versions
from tests.support.patches import IS_SLIMES_SGLANG
from weight_sync.sources.base import buckets


class StockClient:
    def __init__(self, client, ranks):
        self._client = client
        self._ranks = ranks
        self._group = None

    def post(self, route, body):
        return asyncio.run(self._client.post(route, body))

    @contextmanager
    def session(self):
        """What later versions want around a push, unless slime has patched them."""
        wanted = versions.installed().has_update_sessions and not IS_SLIMES_SGLANG
        if wanted:
            self.post("begin_weight_update", {})
        try:
            yield
        finally:
            if wanted:
                self.post("end_weight_update", {})

    @contextmanager
    def paused(self):
        self.post("pause_generation", {})
        asyncio.run(self._client.get("flush_cache"))
        try:
            yield
        finally:
            self.post("continue_generation", {})

    def send_pickles(self, payloads, **fields):
        ranks = [base64.b64encode(payload).decode() for payload in payloads]
        self.post("update_weights_from_tensor", {"serialized_named_tensors": ranks, **fields})

    def send_list(self, tensors, **fields):
        payload = pickle.dumps([(name, t.detach().clone()) for name, t in tensors.items()])
        self.send_pickles([payload] * self._ranks, **fields)

    def send_to_each(self, per_rank):
        self.send_pickles([pickle.dumps([(n, t.clone()) for n, t in d.items()]) for d in per_rank])

    def send_flattened(self, tensors, **fields):
        metadata, start = [], 0
        # Wider types first, since SGLang cannot read one that is not aligned.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        for name, t in tensors.items():
            span = {"start_idx": start, "end_idx": start + t.nbytes, "numel": t.nbytes}
            metadata.append(SimpleNamespace(name=name, shape=t.shape, dtype=t.dtype, **span))
            start += t.nbytes
        flat = torch.cat([t.flatten().view(torch.uint8) for t in tensors.values()])
        payload = pickle.dumps({"flattened_tensor": flat, "metadata": metadata})
        self.send_pickles([payload] * self._ranks, load_format="flattened_bucket", **fields)

    def join(self):
        if self._group:
            return
        size, listener = 1 + self._ranks, create_server(("127.0.0.1", 0))
        (host, port), self._name = listener.getsockname(), uuid.uuid4().hex
        body = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        body |= {"group_name": self._name, "backend": "gloo"}
        with ThreadPoolExecutor(1) as requests:
            joined = requests.submit(self.post, "init_weights_update_group", body)
            patience = timedelta(seconds=60)
            store = dist.TCPStore(
                host, port, size, True, patience, master_listen_fd=listener.detach()
            )
            for prefix in (self._name, f"{self._name}/", "cpu/"):  # as torch nests them
                store = dist.PrefixStore(prefix, store)
            self._group = dist.ProcessGroupGloo(store, 0, size, patience)
            joined.result()

    def broadcast(self, tensors, **fields):
        self.join()
        body = {
            "names": list(tensors),
            "dtypes": [str(t.dtype).removeprefix("torch.") for t in tensors.values()],
            "shapes": [list(t.shape) for t in tensors.values()],
            "group_name": self._name,
        }
        with ThreadPoolExecutor(1) as requests:
            updated = requests.submit(self.post, "update_weights_from_distributed", body | fields)
            for work in [self._group.broadcast(tensor, 0) for tensor in tensors.values()]:
                work.wait()
            updated.result()

    def in_buckets(self, send, tensors, version, bucket_bytes):
        with self.paused(), self.session():
            for bucket in buckets(tensors.items(), bucket_bytes):
                send(bucket, flush_cache=False, weight_version=version)

    def from_disk(self, folder, version):
        with self.paused():
            self.post(
                "update_weights_from_disk", {"model_path": str(folder), "weight_version": version}
            )

    def push(self, route, tensors, folder, bucket_bytes=2**30):
        """slime's whole sequence for one of `ROUTES`, with the version "1"."""
        if route == "disk":
            save_file({n: t.clone() for n, t in tensors.items()}, folder / "model.safetensors")
            self.from_disk(folder, "1")
        else:
            self.in_buckets(getattr(self, route), tensors, "1", bucket_bytes)


ROUTES = ["send_list", "send_flattened", "broadcast", "disk"]
