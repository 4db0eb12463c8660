"""Lists the modules that have hooks. They import SGLang, so they load only in an engine."""


def register() -> None:
    """Registers the plugin's hooks with SGLang."""
    from sglang_bridge import hooks
    from sglang_bridge.plugin import (
        coupling,
        depth,
        eagle3,
        first_load,
        liveness,
        prefix_cache,
        probe_first,
        proposals,
        queries,
        resume,
        routes,
        slime_top_p,
        speculation,
        steps,
        supports,
    )

    updating = (eagle3, first_load, prefix_cache, routes, speculation)
    decoding = (depth, probe_first, proposals, slime_top_p, steps, supports)
    for module in (*updating, *decoding, liveness, queries, resume):
        hooks.wrap(module.HOOKS)
    for module in (coupling, proposals):
        hooks.wrap(module.SPARABLE_HOOKS, required=False)
