"""Runs an SGLang server: `python -m sglang_bridge.server SGLANG_FLAGS`."""

import os
import sys

from sglang_bridge.launch import redaction


def serve(flags: list[str]) -> None:
    """Runs SGLang with the plugin, and with the portable kernels if it is a CPU engine.

    It exits if a hook cannot be applied. The admin key comes from the environment.
    """
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        from sglang_bridge.cpu import kernels

        kernels.install()

        from sglang_bridge.cpu import backend

        backend.register()

    from sglang.launch_server import run_server
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    from sglang_bridge import hooks, protocol, versions

    load_plugins()
    if failed := hooks.failed():
        # Without them a CPU engine would sample greedily, and a push could kill any engine.
        sys.exit(
            f"specroll cannot hook {failed} in this SGLang. Install one from {versions.TESTED}."
        )
    if key := os.environ.get(protocol.ADMIN_KEY_VARIABLE):
        flags = ["--admin-api-key", key, *flags]  # on the command line, every user could read it
        redaction.redact_logs(key)
        app.add_middleware(redaction.RedactServerInfo, secret=key)
    run_server(prepare_server_args(flags))


if __name__ == "__main__":
    serve(sys.argv[1:])
