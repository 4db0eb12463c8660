"""Real engines, forked from a process that has imported SGLang already."""

import multiprocessing
import os
import tempfile

from sglang_bridge.server import serve

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def _run(flags, variables, log, exact_sampling):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(variables)
    tempfile.tempdir = None
    if not exact_sampling:
        from sglang_bridge.cpu import sampling

        sampling.HOOKS.clear()
    serve(flags)


class ForkedServer:
    def __init__(self, flags, variables, log, *, plugin=True, exact_sampling=True):
        variables = variables | {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        if not plugin:
            variables["SGLANG_PLUGINS"] = "none"
        self._process = _context.Process(target=_run, args=(flags, variables, log, exact_sampling))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode
