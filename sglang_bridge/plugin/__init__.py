"""The engine plugin, which SGLang loads through the `sglang.srt.plugins` entry point."""


def register() -> None:
    """Registers the plugin's hooks with SGLang."""
    from sglang_bridge import hooks
    from sglang_bridge.plugin import live_draft, queries, resume, routes, steps

    for module in (live_draft, queries, resume, routes, steps):
        hooks.wrap(module.HOOKS)
