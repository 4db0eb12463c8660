"""Runs a function as the ranks of a real gloo trainer."""

import os
import pickle
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from tests.support.forking import CONTEXT


def _rank(rank, size, folder, environment, work, arguments):
    os.environ.update(environment)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        "gloo", timeout=timedelta(seconds=120), store=store, rank=rank, world_size=size
    )
    result = work(*arguments)
    dist.barrier()
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))


@contextmanager
def started(target, *arguments):
    process = CONTEXT.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def on_ranks(size, work, *arguments):
    """Each rank's result."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        common = (size, folder, dict(os.environ), work, arguments)
        pending = [running.enter_context(started(_rank, rank, *common)) for rank in range(size)]
        while pending:
            wait([process.sentinel for process in pending])
            codes = {process: process.exitcode for process in pending}
            assert not any(codes.values()), "a rank failed"
            pending = [process for process, code in codes.items() if code is None]
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
