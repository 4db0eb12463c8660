"""Target pushes in the forms that slime sends, by a client that knows nothing of specroll."""

import asyncio
import base64
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from socket import create_server
from types import SimpleNamespace

import torch
import torch.distributed as dist

GROUP = "trainer"


def _tensors(policy):
    return {name: parameter.detach() for name, parameter in policy.named_parameters()}


def as_list(engine, policy, folder):
    engine.push_stock(_tensors(policy))


def as_flattened_bucket(engine, policy, folder):
    tensors, metadata, start = _tensors(policy), [], 0
    for name, t in tensors.items():
        span = {"start_idx": start, "end_idx": start + t.nbytes, "numel": t.nbytes}
        metadata.append(SimpleNamespace(name=name, shape=t.shape, dtype=t.dtype, **span))
        start += t.nbytes
    flat = torch.cat([t.flatten().view(torch.uint8) for t in tensors.values()])
    payload = base64.b64encode(pickle.dumps({"flattened_tensor": flat, "metadata": metadata}))
    ranks = [payload.decode()] * engine.spec.tensor_parallel
    body = {"serialized_named_tensors": ranks, "load_format": "flattened_bucket"}
    engine.update("update_weights_from_tensor", body)


def from_disk(engine, policy, folder):
    policy.save_pretrained(folder / "policy")
    engine.update("update_weights_from_disk", {"model_path": str(folder / "policy")})


def _join_group(engine, requests):
    size, listener = 1 + engine.spec.tensor_parallel, create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    body = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
    body |= {"group_name": GROUP, "backend": "gloo"}
    joined = requests.submit(asyncio.run, engine.client.post("init_weights_update_group", body))
    patience = timedelta(seconds=60)
    store = dist.TCPStore(host, port, size, True, patience, master_listen_fd=listener.detach())
    for prefix in (GROUP, f"{GROUP}/", "cpu/"):  # as torch nests them on the engine's side
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupGloo(store, 0, size, patience)
    joined.result()
    return group


def by_broadcast(engine, policy, folder):
    tensors = _tensors(policy)
    body = {
        "names": list(tensors),
        "dtypes": [str(t.dtype).removeprefix("torch.") for t in tensors.values()],
        "shapes": [list(t.shape) for t in tensors.values()],
        "group_name": GROUP,
    }
    with ThreadPoolExecutor(1) as requests:
        group = _join_group(engine, requests)
        updated = requests.submit(engine.update, "update_weights_from_distributed", body)
        for tensor in tensors.values():
            group.broadcast(tensor, 0).wait()
        updated.result()


ROUTES = [as_list, as_flattened_bucket, from_disk, by_broadcast]
