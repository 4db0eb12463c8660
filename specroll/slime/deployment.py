"""Reads which engines slime starts, from its flags and the file of `--sglang-config`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from sglang_bridge.router import DISAGGREGATED_TYPES
from specroll.config.files import read_yaml
from specroll.config.settings import Section, validated


class ServerGroup(BaseModel):
    worker_type: str = "regular"
    num_gpus_per_engine: int | None = None
    overrides: dict[str, Any] = {}

    def setting(self, args: Namespace, name: str) -> Any:
        """Returns the value of one of SGLang's settings for this group's engines."""
        own = {key.replace("-", "_"): value for key, value in self.overrides.items()}
        return own.get(name, getattr(args, f"sglang_{name}", None))


class ServedModel(BaseModel):
    """One model in `--sglang-config`. Each has a router of its own."""

    name: str = "default"
    model_path: str | None = None
    num_gpus_per_engine: int | None = None
    update_weights: bool | None = None
    groups: list[ServerGroup] = Field(
        default=[ServerGroup()], validation_alias=AliasChoices("server_groups", "engine_groups")
    )

    @property
    def engine_groups(self) -> list[ServerGroup]:
        return [group for group in self.groups if group.worker_type != "placeholder"]

    def is_policy_checkpoint(self, args: Namespace) -> bool:
        paths = (group.overrides.get("model_path", self.model_path) for group in self.groups)
        return all(path is None or path == args.hf_checkpoint for path in paths)


class _SglangConfig(Section, extra="ignore", frozen=True):
    sglang: list[ServedModel] = Field(min_length=1)


def served_models(args: Namespace) -> list[ServedModel]:
    if not (file := getattr(args, "sglang_config", None)):
        return [ServedModel()]
    return validated(_SglangConfig, read_yaml(Path(file)), f" in {file}").sglang


def policy_model(args: Namespace) -> ServedModel:
    """Returns the model that slime pushes the policy to."""
    models = served_models(args)
    for model in models:
        is_updated = model.update_weights
        if is_updated or (is_updated is None and model.is_policy_checkpoint(args)):
            return model
    return models[0]


def is_disaggregated(args: Namespace) -> bool:
    """Returns whether the policy's prefill and decode run on separate engines."""
    types = (group.worker_type for group in policy_model(args).groups)
    has_servers = bool(getattr(args, "prefill_num_servers", None))
    return has_servers or not DISAGGREGATED_TYPES.isdisjoint(types)


def policy_router(args: Namespace) -> str:
    """Returns the URL of the policy's router. Only the rollout manager's `args` know it."""
    routers = getattr(args, "sglang_model_routers", None) or {}
    first = (args.sglang_router_ip, args.sglang_router_port)
    host, port = routers.get(policy_model(args).name, first)
    return f"http://[{host}]:{port}" if ":" in host and "[" not in host else f"http://{host}:{port}"
