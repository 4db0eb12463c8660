"""Shrinks a slime command to a tiny model, a small layout and a small batch, on a CPU."""

import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from specroll.rehearsal import tiny_model
from specroll.rehearsal.changes import Changes
from specroll.rehearsal.cpu.network import PRETENDED_GPUS, is_local
from specroll.rehearsal.cpu.trainer import PACKED_TOKENS
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.config_files import read_as_slime_does
from specroll.slime.launch.plan import ADAPTIVE_CONFIG, ALGORITHM, DRAFT, Plan
from specroll.slime.settings import KEY, trained_kind_in
from specroll_core.model_config import dtype_of
from specroll_core.weight_files import read_config

_PROMPTS, _SAMPLES, _RESPONSE_TOKENS, _RESPONSE_TOKENS_WITH_TOOLS = 2, 2, 48, 192
_TRAINING_ROWS, _EVALUATION_ROWS = 64, 2

_SIZE_FLAGS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "num_experts": "num_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
}
_OF_OTHER_FAMILIES = (
    r"spec|model_name|custom_model_provider_path|num_experts|moe_.*|.*mtp_.*|.*routing_replay"
    r"|multi_latent_attention|.*_lora_rank|qk_.*|v_head_dim|mscale.*|rotary_.*|.*rope_.*"
    r"|post_.*_layernorm|add_qkv_bias|apply_layernorm_1p|attention_output_gate|use_gated_attention"
    r"|no_position_embedding|layernorm_epsilon|allgather_cp|multimodal_keys|freeze_indexer"
)
_STAND_IN_FLAGS = {
    "swiglu": True,
    "disable_bias_linear": True,
    "qk_layernorm": True,
    "untie_embeddings_and_output_weights": True,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "norm_epsilon": tiny_model.STAND_IN["rms_norm_eps"],
    "rotary_base": tiny_model.STAND_IN["rope_theta"],
}
_PARALLELISM = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
)
_OF_THE_LAYOUT = (
    r"decoder_.*_pipeline_num_layers|.*virtual.*|pipeline_model_parallel_layout|expert_.*_size"
    r"|account_for_.*|sglang_config|prefill_num_servers|rollout_external.*"
    r"|critic_num_.*|eval_num_gpus.*|eval_sglang_.*|pin_rollout_manager_to_head"
)
_NEEDING_GPUS = (
    r"fp8.*|fp16|.*cpu_offload|overlap_.*|use_precision_aware_optimizer|tp_comm_.*|.*deepep.*"
    r"|.*deepgemm.*|moe_.*_fusion|moe_token_dispatcher_type|.*cuda_graph.*|attention_backend"
    r"|transformer_impl|distributed_backend|rollout_data_transport|deterministic_mode|async_save"
    r"|.*memory_(snapshot|history|recorder).*|profile.*|use_pytorch_profiler|cross_entropy_.*"
    r"|true_on_policy_mode|debug_deterministic_collective|offload_train_(target|disk_.*)|p2p_.*"
    r"|stream_optimizer_.*|object_store_backend|mooncake_.*|megatron_to_hf_mode|qkv_format"
    r"|sglang_(?!speculative_(algorithm|num_|eagle|adaptive|draft_model_path)|.*_parser"
    r"|grammar_backend|server_concurrency|enable_weights_cpu_backup|dp_size|context_length"
    r"|enable_dp_attention$).*|router_(?!policy).*"
)
_REACHING_OUTSIDE = (
    r"save_(?!interval).*|dump_details|critic_(load|save)|.*ckpt_step|start_rollout_id|megatron_config_path"
    r"|wandb_(key|host|run_id|team)|use_tensorboard|tensorboard_dir|tb_.*|http_proxy|ci_.*_grad_norm"
    r"|no_save_optim|use_distributed_post|rollout_data_dir|rollout_session_id|.*mlflow.*|.*dumper_.*"
    r"|use_prometheus|prometheus_.*|.*dashboard.*|session_server_ip|ci_save_.*"
)
_CPU_FLAGS = {
    "no_rope_fusion": True,
    "no_gradient_accumulation_fusion": True,
    "no_masked_softmax_fusion": True,
    "no_persist_layer_norm": True,
    "sglang_device": "cpu",
    "sglang_attention_backend": "torch_native",
    "sglang_dtype": "float32",
    "sglang_max_total_tokens": 32768,
    "sglang_max_running_requests": 16,
    "sglang_disable_overlap_schedule": True,
    "sglang_sleep_on_idle": True,
    "router_prometheus_host": "127.0.0.1",
}


def _set(command: SlimeCommand, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        command.set(name, value)


def _remove(command: SlimeCommand, pattern: str) -> None:
    command.remove(*(name for name in command.names() if re.fullmatch(pattern, name)))


def _sliced(file: str, rows: int) -> str:
    return file if file.endswith("]") else f"{file}@[:{rows}]"


def _shrunk_evaluation(node: Any, response_tokens: int) -> Any:
    """Returns the content of `--eval-config`, with fewer rows and shorter responses."""
    if isinstance(node, list):
        return [_shrunk_evaluation(item, response_tokens) for item in node]
    if not isinstance(node, dict):
        return node
    shrunk = {key: _shrunk_evaluation(value, response_tokens) for key, value in node.items()}
    limits = {"max_response_len": response_tokens, "n_samples_per_eval_prompt": _SAMPLES}
    paths = {"path": _sliced(str(node["path"]), _EVALUATION_ROWS)} if "path" in node else {}
    return shrunk | {key: value for key, value in limits.items() if key in node} | paths


class Shrinker:
    """Edits a plan in place, so that it runs inside `folder`, and keeps a list of the changes."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._command, self._folder = plan, plan.command, folder
        self.model, self.draft = folder / "model", folder / "draft"
        self.checkpoints, self.runs = folder / "checkpoints", folder / "runs"
        self.config = tiny_model.tiny_config(plan.target())
        self.quantised = folder / "model-fp8" if plan.target().is_block_fp8 else None
        """The folder for the model in block FP8, if the engines are to serve that."""
        self.changes = Changes(plan.command)
        command = plan.command
        self.real_dtype = str(command.get("sglang_dtype", "auto"))
        """What the real engines would be given as their dtype."""
        if command.get("fp16"):
            self.real_dtype = "float16"
        self.draft_dtype: str | None = None
        """The dtype of the real run's own draft, if it has one."""
        if trained_kind_in(command.namespace()) and not plan.new_draft:
            self.draft_dtype = dtype_of(read_config(Path(command.get(DRAFT)))) or "float32"

    def _stand_in_for_model(self) -> None:
        command = self._command
        _remove(command, _OF_OTHER_FAMILIES)
        _set(command, _STAND_IN_FLAGS)
        if command.get(ALGORITHM) and not trained_kind_in(command.namespace()):
            command.set(ALGORITHM, self._plan.kind.draft.algorithm)
            self._plan.section("draft")["time_share"] = 0
            self._plan.frozen_because = "it stands in for your model's own"

    def _shrink_model(self) -> None:
        command, family = self._command, self._plan.target().config.get("model_type")
        reason = f"Model: a tiny random {self.config['model_type']} model, with your tokenizer."
        is_stand_in = family != self.config["model_type"]
        if is_stand_in:
            reason += (
                f" A {family} model cannot be rehearsed, so your model's flags and conversion are "
                "not tried."
            )
        sizes = {name: self.config[key] for name, key in _SIZE_FLAGS.items() if key in self.config}
        with self.changes.because(reason):
            if is_stand_in:
                self._stand_in_for_model()
            _set(command, sizes | {"group_query_attention": True, "hf_checkpoint": self.model})
            command.config[KEY].pop("model", None)
            command.remove("moe_layer_freq", "tokenizer_model", "recompute_num_layers")
            if command.get("recompute_granularity") == "full":
                command.set("recompute_num_layers", 1)
        if self.quantised:
            with self.changes.because("Engines: that model in block FP8, with smaller blocks."):
                command.set("hf_checkpoint", self.quantised)
                command.remove("check_weight_update_equal")  # slime's quantiser rounds otherwise

    def _shrink_draft(self) -> None:
        plan, command = self._plan, self._command
        command.set(DRAFT, self.draft)
        draft = plan.section("draft")
        draft |= {"path": None, "vocab_size": tiny_model.DRAFT_VOCAB_SIZE}
        if plan.new_draft:
            plan.new_draft = self.draft
            draft |= {"learning_rate": 5e-3}
        if plan.steps_file:
            plan.steps_file = self._folder / plan.steps_file.name
            command.set(ADAPTIVE_CONFIG, plan.steps_file)
        if not plan.frozen_because:  # it trains in every iteration, however short that is
            draft |= {"time_share": 1000, "good_acceptance": 1, "max_updates": 8}

    def _shrink_layout(self, engine_ranks: int) -> None:
        command, size = self._command, self._plan.settings.rehearsal
        split = next((name for name in _PARALLELISM if command.get(name, 1) > 1), None)
        context_ranks = command.get("context_parallel_size", 1)
        _remove(command, _OF_THE_LAYOUT)
        command.remove(*_PARALLELISM)
        if split:
            command.set(split, size.trainer_ranks)
        if command.get("tensor_model_parallel_size", 1) == 1:
            command.remove("sequence_parallel")
        if tokens := command.get("max_tokens_per_gpu"):
            # Generate functions take the product of these two as their context.
            share = context_ranks / command.get("context_parallel_size", 1)
            command.set("max_tokens_per_gpu", math.ceil(tokens * share))
        layout = {
            "actor_num_nodes": 1,
            "actor_num_gpus_per_node": size.trainer_ranks,
            "expert_tensor_parallel_size": 1,
            "num_gpus_per_node": PRETENDED_GPUS,
            "rollout_num_gpus": size.engines * engine_ranks,
            "rollout_num_gpus_per_engine": engine_ranks,
        }
        _set(command, layout)
        if engine_ranks > 1:
            command.set("sglang_dp_size", engine_ranks)
        else:
            command.remove("sglang_dp_size", "sglang_enable_dp_attention")

    def _move_to_cpu(self) -> None:
        command, size = self._command, self._plan.settings.rehearsal
        has_dp = command.get("sglang_enable_dp_attention") and command.get("sglang_dp_size", 1) > 1
        ranks = "1 trainer rank" if size.trainer_ranks == 1 else "2 trainer ranks"
        engines = "1 engine" if size.engines == 1 else f"{size.engines} engines"
        each = " with 2 ranks of DP attention" if has_dp else ""
        with self.changes.because(f"Layout: {ranks} and {engines}{each}."):
            self._shrink_layout(2 if has_dp else 1)
        with self.changes.because("Device: the CPU, without what only a GPU can do."):
            _remove(command, _NEEDING_GPUS)
            for name in ("update_weight_transport", "update_weight_transfer_mode"):
                if command.get(name) == "p2p":
                    command.remove(name)
            _set(command, _CPU_FLAGS)

    def _shrink_evaluation(self, response_tokens: int) -> None:
        command = self._command
        if sets := command.values("eval_prompt_data"):
            files = range(len(sets) > 1, len(sets), 2)  # names and files alternate
            sets = [_sliced(w, _EVALUATION_ROWS) if i in files else w for i, w in enumerate(sets)]
            command.set("eval_prompt_data", sets)
        if file := command.get("eval_config"):
            content = _shrunk_evaluation(read_as_slime_does(file), response_tokens)
            copy = self._folder / "eval.yaml"
            copy.write_text(yaml.safe_dump(content))
            command.set("eval_config", copy)
        if command.get("eval_interval"):
            sizes = {
                "eval_max_response_len": response_tokens,
                "n_samples_per_eval_prompt": _SAMPLES,
            }
            _set(command, sizes | {"eval_interval": self._plan.settings.rehearsal.iterations})

    def _shrink_batch(self, tokens: int) -> None:
        command = self._command
        steps = min(2, command.get("num_steps_per_rollout", 1))
        _remove(command, r"num_epoch|num_steps_per_rollout|.*micro_batch_size")
        batch = {
            "num_rollout": self._plan.settings.rehearsal.iterations,
            "rollout_batch_size": _PROMPTS,
            "over_sampling_batch_size": _PROMPTS + bool(command.get("over_sampling_batch_size")),
            "n_samples_per_prompt": _SAMPLES,
            "global_batch_size": _PROMPTS * _SAMPLES // steps,
            "rollout_max_response_len": tokens,
            "sglang_server_concurrency": _PROMPTS * _SAMPLES,
            "data_pad_size_multiplier": 8,
        }
        _set(command, batch)
        if file := command.get("prompt_data"):
            command.set("prompt_data", _sliced(file, _TRAINING_ROWS))
        self._shrink_evaluation(tokens)
        self._plan.section("monitor").update(probe_prompts=1, probe_tokens=16, probe_context=256)

    def _suit_random_text(self) -> None:
        command, settings, because = self._command, self._plan.settings, self.changes.because
        # A resume for one more iteration would otherwise be refused, as another schedule.
        schedule = {"lr": 3e-5, "lr_decay_style": "constant", "override_opt_param_scheduler": True}
        with because("Loss: an entropy term and a constant rate, so that each push is a change."):
            _remove(command, r"lr_.*|min_lr")
            _set(command, schedule | {"entropy_coef": 0.01})
        with because("Filter: none, since random text may never pass it."):
            command.remove("dynamic_sampling_filter_path")
        rollout = settings.rollout
        if settings.tools and rollout.tool_choice == "auto" and rollout.max_turns > 1:
            forced = {"tool_choice": "required", "parallel_calls": False, "max_turns": 2}
            with because("Tools: each episode must call one, with random arguments."):
                section = self._plan.section("rollout")
                section.update(forced, reasoning="none", max_reasoning_chars=None)

    def _redirect_output(self) -> None:
        command = self._command
        _remove(command, _REACHING_OUTSIDE)
        replacements = {
            "opd_teacher_load": self.model,
            "update_weight_disk_dir": self._folder / "pushes",
            "update_weight_local_checkpoint_dir": self._folder / "pulled",
            "eval_hf_dir": self._folder / "snapshots",
        }
        _set(command, {name: path for name, path in replacements.items() if command.get(name)})
        _set(command, {"ref_load": self.model, "load": self.checkpoints, "save": self.checkpoints})
        command.set("save_interval", self._plan.settings.rehearsal.iterations)
        if command.get("use_wandb"):
            _set(command, {"wandb_mode": "offline", "wandb_dir": self._folder / "wandb"})
        command.config[KEY]["out"] = str(self.runs)

    def _confine(self) -> None:
        command = self._command
        with self.changes.because("Output: in its own folder, so nothing of yours is touched."):
            self._redirect_output()
        if not is_local(urlsplit(command.get("rm_url", "")).hostname or ""):
            pattern = "rm_url|custom_rm_path|custom_reward_post_process_path|.*opd.*|reward_key"
            with self.changes.because("Reward: random, since yours is on another host."):
                _remove(command, pattern)
                command.set("rm_type", "random")

    def suit_stock_sglang(self) -> None:
        """Removes what only the SGLang in slime's or miles' image can do."""
        pattern = "update_weight_(mode|transfer_mode|local_checkpoint_dir)"
        with self.changes.because("SGLang: without what needs the patches that yours lacks."):
            _remove(self._command, pattern if self._plan.is_miles else f"{pattern}|rollout_top_p")

    def shrink(self) -> None:
        plan, because = self._plan, self.changes.because
        self._shrink_model()
        if trained_kind_in(self._command.namespace()):
            tiny = "a tiny untrained one" if plan.new_draft else "a tiny one"
            with because(f"Draft: {tiny} for that model."):
                self._shrink_draft()
        self._move_to_cpu()
        tokens = _RESPONSE_TOKENS_WITH_TOOLS if plan.settings.shapes_turns else _RESPONSE_TOKENS
        with because(
            f"Batch: {_PROMPTS} of your prompts, with {_SAMPLES} responses of {tokens} tokens, "
            f"packed up to {PACKED_TOKENS} tokens."
        ):
            self._shrink_batch(tokens)
        self._suit_random_text()
        self._confine()
