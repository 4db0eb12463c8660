"""What SGLang can do with a draft under the flags of a slime command."""

import re
from argparse import Namespace
from importlib.util import find_spec

from draft.base import DraftShape
from sglang_bridge.adaptive_steps import FIXING_THE_STEPS
from sglang_bridge.lossy_flags import settings_allow_rejection
from specroll.slime.deployment import ServerGroup, policy_model, served_models
from specroll.slime.settings import flag
from specroll_core.target_folder import TargetFolder

_EXCLUDING_A_DRAFT = (
    "enable_mixed_chunk",
    "enable_unified_memory",
    "enable_lmcache",
    "enable_layernorm_sp",
)
_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_LATENT_BACKEND = re.compile(r".*mla|[nd]sa|dsv4")


def _set_for_any_engine(args: Namespace, *names: str) -> str | None:
    groups = policy_model(args).engine_groups
    return next((flag(f"sglang_{n}") for n in names for g in groups if g.setting(args, n)), None)


def _attention_dp_size(args: Namespace, group: ServerGroup) -> int:
    older = group.setting(args, "enable_dp_attention") and group.setting(args, "dp_size")
    return int(group.setting(args, "attn_dp_size") or older or 1)


def obstacle_to_drafting(args: Namespace) -> str | None:
    """Returns a flag beside which some versions of SGLang refuse to speculate."""
    for group in policy_model(args).engine_groups:
        for name in ("dcp_size", "dwdp_size"):
            if (group.setting(args, name) or 1) > 1:
                return flag(f"sglang_{name}")
    return _set_for_any_engine(args, *_EXCLUDING_A_DRAFT)


def obstacle_to_adaptive_steps(args: Namespace) -> str | None:
    """Returns the flag under which SGLang always drafts the same number of tokens."""
    return _set_for_any_engine(args, *FIXING_THE_STEPS)


def has_dp_attention(args: Namespace) -> bool:
    """Returns whether any of the policy's engines has several ranks of DP attention."""
    return any(_attention_dp_size(args, group) > 1 for group in policy_model(args).engine_groups)


def reproducibility_flag(args: Namespace) -> str | None:
    """Returns the flag by which the user asks for the same samples in every run."""
    if vars(args).get("true_on_policy_mode"):
        return "--true-on-policy-mode"
    return _set_for_any_engine(args, "enable_deterministic_inference")


def allow_rejection(args: Namespace) -> bool:
    """Returns whether all engines would start with rejection sampling, as far as this host sees."""

    def allows(group: ServerGroup) -> bool:
        return settings_allow_rejection(lambda name: group.setting(args, name.replace("-", "_")))

    groups = (group for model in served_models(args) for group in model.engine_groups)
    is_known = find_spec("sglang") is not None
    return is_known and all(map(allows, groups)) and not reproducibility_flag(args)


def obstacle_to_splitting(args: Namespace, draft: DraftShape) -> str | None:
    """Returns why an engine's GPUs cannot share the draft. Under DP attention, fewer of them do."""
    model = policy_model(args)
    usual = model.num_gpus_per_engine or vars(args).get("rollout_num_gpus_per_engine") or 1
    for group in model.engine_groups:
        others = _attention_dp_size(args, group) * (group.setting(args, "attn_cp_size") or 1)
        ranks = max(1, (group.num_gpus_per_engine or usual) // others)
        if obstacle := draft.obstacle_to_splitting(ranks):
            return obstacle
    return None


def needs_own_attention_backend(args: Namespace, target: TargetFolder) -> bool:
    """Returns whether the draft would inherit a backend that runs only latent attention.

    For such a target SGLang chooses one by itself, on some GPUs.
    """
    groups = policy_model(args).engine_groups
    named = [str(own) for g in groups for name in _BACKENDS if (own := g.setting(args, name))]
    if named:
        return any(map(_LATENT_BACKEND.fullmatch, named))
    return bool(target.config.get("kv_lora_rank") or target.config.get("index_topk"))
