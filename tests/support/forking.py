"""Real engines, forked from a process that has imported SGLang already."""

import multiprocessing
import os
import tempfile

from sglang_bridge.server import serve
from tests.support import patches

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _run(flags, variables, log, setup):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.pop("SPECROLL_ADMIN_KEY", None)
    os.environ.update(variables)
    tempfile.tempdir = None
    if patches.IS_SLIMES_SGLANG:
        patches.sessions_are_optional()
    if setup:
        setup()
    serve(flags)


class ForkedServer:
    def __init__(self, flags, variables, log, *, plugin=True, setup=None):
        variables = variables | {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        if not plugin:
            variables["SGLANG_PLUGINS"] = "none"
        self._process = CONTEXT.Process(target=_run, args=(flags, variables, log, setup))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode
