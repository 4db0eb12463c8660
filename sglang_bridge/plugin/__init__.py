"""The engine plugin, which SGLang loads through the `sglang.srt.plugins` entry point."""


def register() -> None:
    """Registers the plugin's hooks with SGLang."""
    from sglang_bridge import hooks
    from sglang_bridge.plugin import (
        first_load,
        live_draft,
        prefix_cache,
        queries,
        resume,
        routes,
        steps,
    )

    for module in (first_load, live_draft, prefix_cache, queries, resume, routes, steps):
        hooks.wrap(module.HOOKS)
