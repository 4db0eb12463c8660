"""The engine plugin, which SGLang loads through the `sglang.srt.plugins` entry point."""


def register() -> None:
    from sglang_bridge import hooks
    from sglang_bridge.plugin import adaptive, live_draft, questions, resume, routes

    for module in (adaptive, live_draft, questions, resume, routes):
        hooks.wrap(module.HOOKS)
