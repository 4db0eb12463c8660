"""slime's own code against real engines. `make test-slime` runs these."""

import base64
import subprocess
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import ray
import torch
import wandb

from rollout.errors import RewardError
from sglang_bridge.client import EngineClient
from specroll import TaskError
from specroll.slime import hooks
from specroll.slime.samples import METADATA_KEY, flattened
from specroll.slime.settings import HOOKS, POST_PROCESS, POST_PROCESS_HOOK, ROLLOUT
from tests.slime.launch import TRAINING, join_ray, make_args
from tests.slime.test_settings import for_tiny
from tests.support import agents, environments, task
from tests.support.runs import wandb_history
from tests.support.tiny import CHAT_TEMPLATE
from tests.support.trainers import on_ranks

stock = pytest.importorskip(
    "slime.rollout.sglang_rollout", reason="needs a checkout of slime on PYTHONPATH"
)
Sample = import_module("slime.utils.types").Sample

pytestmark = pytest.mark.slime

UNSET = """apply_chat_template_kwargs buffer_filter_path ci_test custom_generate_function_path
custom_rollout_log_function_path dump_details dynamic_sampling_filter_path group_rm log_passrate
load_debug_rollout_data log_reward_category mask_offpolicy_in_partial_rollout multimodal_keys
partial_rollout rollout_all_samples_process_path rollout_max_prompt_len rollout_sample_filter_path
rollout_shuffle rollout_skip_special_tokens rollout_stop rollout_stop_token_ids sglang_dp_size
use_rollout_routing_replay use_tensorboard wandb_always_use_train_step use_distributed_post
rollout_max_context_len allgather_cp eval_max_prompt_len eval_reward_key use_wandb"""
TOOLS = {
    "tools": [f"{task.__file__}:add"],
    "rollout": {"tool_choice": "required", "parallel_calls": False, "max_turns": 2},
}


async def reward(args, sample):
    return float(len(sample.response))


@pytest.fixture
def engine(keyless_engine):
    return keyless_engine


@pytest.fixture
def launch(qwen3, engine, prompt_file, monkeypatch):
    monkeypatch.setattr(hooks, "_rollout_hooks", None)
    monkeypatch.setattr(hooks, "_generator", None)
    type(stock.GenerateState)._instances.clear()

    def args_and_data(url, used, settings=(), **flags):
        given = dict.fromkeys(UNSET.split()) | {
            "prompt_data": prompt_file,
            "input_key": "input",
            "label_key": "label",
            "metadata_key": "metadata",
            "tool_key": "tools",
            "apply_chat_template": used == [ROLLOUT],
            "rollout_global_dataset": True,
            "over_sampling_batch_size": 2,
            "custom_rm_path": f"{__name__}.reward",
            "rollout_seed": 0,
            "rollout_top_p": 1.0,
            "rollout_top_k": -1,
            "rollout_num_engines": 1,
            "rollout_num_gpus": 1,
            "advantage_estimator": "grpo",
        }
        given = {key: value for key, value in given.items() if key not in used}
        args = make_args(
            qwen3, url, used, {"chain": {}, "draft": TRAINING, **dict(settings)}, **given | flags
        )
        import_module("slime.utils.http_utils").init_http_client(args)
        return args, import_module("slime.rollout.data_source").RolloutDataSourceWithBuffer(args)

    return args_and_data


def test_the_stock_rollout_gets_a_right_accept_rate_and_our_metrics(
    engine, start_router, launch, tmp_path
):
    log = import_module("slime.observability.rollout_metrics").log_rollout_data
    args, data = launch(start_router(engine).url, [ROLLOUT], use_wandb=True)
    with wandb.init(dir=tmp_path):
        for rollout_id, function in enumerate([stock.generate_rollout, hooks.generate_rollout]):
            output = function(args, rollout_id, data, evaluation=False)
            log(rollout_id, args, list(flattened(output.samples)), output.metrics, 1.0)
    plain, ours = wandb_history(tmp_path)
    assert plain["rollout/spec_accept_rate"] == 0
    assert ours["rollout/spec_accept_rate"] == pytest.approx(
        (ours["spec/accept_length"] - 1) / 3, abs=0.15
    )
    assert (ours["rollout/step"], ours["spec/accept_length"] > 2) == (1, True)
    assert all(sample.reward == len(sample.response) for sample in flattened(output.samples))

    dataset = import_module("slime.utils.eval_config").EvalDatasetConfig(
        name="set",
        path=args.prompt_data + "@[:2]",
        input_key="input",
        label_key="label",
        n_samples_per_eval_prompt=1,
        temperature=1.0,
        top_p=1.0,
        top_k=-1,
        max_response_len=16,
    )
    args.eval_datasets = [dataset]
    evaluated = hooks.generate_rollout(args, 1, data, evaluation=True).data["set"]["samples"]
    assert sum(sample.spec_info.spec_accept_rate for sample in evaluated) > 0


def score_with_slime(cluster, tiny, args, samples, layout):
    """Its own batches and log-probs, in a pass without gradients and in a training pass."""
    from tests.slime import replay

    join_ray(*cluster)
    accelerator = import_module("slime.utils.accelerator")
    accelerator.current_device = accelerator.device = lambda: "cpu"
    data, loss, cp = (
        import_module(f"slime.backends.megatron_utils.{n}") for n in ("data", "loss", "cp_utils")
    )
    model = replay.build(tiny, **layout)
    lengths = {
        "total_lengths": [len(sample.tokens) for sample in samples],
        "response_lengths": [sample.response_length for sample in samples],
    }

    def score():
        columns = {
            "tokens": [torch.tensor(sample.tokens) for sample in samples],
            "loss_masks": [torch.tensor(sample.loss_mask) for sample in samples],
        }
        feed = SimpleNamespace(get_next=lambda keys: columns | lengths)
        batch = data.get_batch(feed, ["tokens"], 4)
        inputs = {"input_ids": batch["tokens"], "packed_seq_params": batch["packed_seq_params"]}
        logits = model(**inputs, position_ids=None, attention_mask=None)
        return loss.get_log_probs_and_entropy(
            logits,
            args=args,
            unconcat_tokens=batch["unconcat_tokens"],
            with_entropy=True,
            **lengths,
        )[1]

    def mine(name):
        rows = zip(samples, *lengths.values(), strict=True)
        return torch.cat(
            [cp.slice_log_prob_with_cp(torch.tensor(getattr(s, name)), *n) for s, *n in rows]
        )

    with torch.no_grad():
        unmasked = torch.cat(score()["log_probs"])
        hooks.before_log_prob(args, [model], "ref_")
        old = torch.cat(score()["log_probs"])
    hooks.before_train_step(args, 0, 0, [model], None, None)
    trained = score()
    new, entropy, own = (
        torch.cat(trained["log_probs"]),
        torch.cat(trained["entropy"]),
        mine("loss_mask").bool(),
    )
    (new[own].sum() + entropy.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert (new - old).exp().eq(1).all()
    return [
        float((values.detach() - mine("rollout_log_probs"))[own].abs().max())
        for values in (new, unmasked)
    ]


def test_tool_calls_become_samples_that_slimes_trainer_scores_as_the_engine_did(
    engine, start_router, launch, cluster
):

    flags = {"rollout_max_response_len": 96, "rollout_temperature": 0.7, "log_probs_chunk_size": -1}
    settings = TOOLS | {"draft": {"time_share": 0}}
    args, data = launch(start_router(engine).url, HOOKS, settings, **flags, entropy_coef=0.1)
    samples = list(flattened(hooks.generate_rollout(args, 0, data).samples))

    assert {type(sample) for sample in samples} == {Sample}
    for sample in (sample for sample in samples if sample.status is Sample.Status.COMPLETED):
        (call,) = sample.metadata[METADATA_KEY]["tool_calls"]
        assert f"tool\n{sum(call['arguments'].values())}<|im_end|>" in sample.response
        assert 0 < sum(sample.loss_mask) < sample.response_length == len(sample.rollout_log_probs)
        assert (sample.weight_versions, sample.reward) == (["default"] * 2, len(sample.response))
        assert 0 < sample.spec_info.spec_accept_rate <= 1
    assert Sample.Status.COMPLETED in {sample.status for sample in samples}

    here = (cluster[0], ray.get_runtime_context().namespace)
    gaps = on_ranks(4, score_with_slime, here, engine.tiny, args, samples, {"tp": 2, "cp": 2})
    assert max(masked for masked, _ in gaps) < 1e-3 < max(unmasked for _, unmasked in gaps)


def generate(args, sample, **sampling):
    sampling = stock.GenerateState(args).sampling_params | sampling
    return import_module("slime.utils.async_utils").run(
        stock.generate_and_rm(args, sample, sampling)
    )


def types_in(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return {type(value)}.union(*map(types_in, inner if isinstance(inner, list | tuple) else ()))


@pytest.mark.parametrize("transport", ["object-store", "straw"])
def test_a_partial_rollout_goes_on_in_mid_call_with_its_top_p_data(
    engine, launch, cluster, monkeypatch, transport
):
    flags = {"partial_rollout": True, "mask_offpolicy_in_partial_rollout": True}
    flags["rollout_data_transport"] = transport
    args, data = launch(
        engine.url, HOOKS, TOOLS, **flags, rollout_max_response_len=96, rollout_temperature=0.3
    )
    hooks._rollout_hooks = hooks.RolloutHooks(args)
    hooks._rollout_hooks.prepare(0)
    state, post = stock.GenerateState(args), EngineClient.post

    async def aborted_and_with_nuclei(client, route, body, *more):
        """Only slime's patched SGLang sends top-p data, so each token is made its own nucleus."""
        reply = await post(client, route, body, *more)
        if route == "generate":
            meta = reply["meta_info"]
            if (
                "specroll_resume" not in body["sampling_params"]["custom_params"]
                and not sample.tokens
            ):
                del meta["output_token_logprobs"][-6:]
                meta["finish_reason"], state.aborted = {"type": "abort"}, True
            ids = [row[1] for row in meta["output_token_logprobs"]] + [7]  # one beyond the stop
            for key, values in (("ids", ids), ("offsets", range(len(ids) + 1))):
                meta[f"top_p_token_{key}"] = base64.b64encode(
                    numpy.int32(values).tobytes()
                ).decode()
        return reply

    monkeypatch.setattr(EngineClient, "post", aborted_and_with_nuclei)
    sample, top_p = data.get_samples(1)[0][0], {"custom_params": {"return_top_p_token_ids": True}}
    generate(args, sample, **top_p)
    begun, length = list(sample.tokens), sample.response_length
    assert (sample.status, sample.reward, '"arguments' in sample.response) == (
        Sample.Status.ABORTED,
        None,
        True,
    )

    if transport == "straw":  # whose files, in slime 0.4.0, take only plain data
        plain = {dict, list, tuple, str, bytes, int, float, bool, type(None)}
        assert types_in([sample.metadata, sample.specroll_episode]) <= plain

    state.reset()
    generate(args, sample, **top_p)
    assert (sample.status, sample.tokens[: len(begun)]) == (Sample.Status.COMPLETED, begun)
    assert (
        sample.metadata[METADATA_KEY]["tool_calls"][0]["valid"],
        len(sample.weight_versions),
    ) == (
        True,
        3,
    )
    assert sample.loss_mask[: length + 1] == [0] * length + [1]
    sampled = [
        t
        for turn in sample.metadata[METADATA_KEY]["turns"]
        for t in sample.tokens[turn["start"] : turn["stop"]]
    ]
    assert sample.rollout_top_p_token_ids.tolist() == sampled


def test_an_environment_scores_its_samples_and_an_aborted_one_begins_anew(
    engine, start_router, launch, cluster, monkeypatch
):
    settings = {"environment": f"{environments.__name__}:Tally", "rollout": TOOLS["rollout"]}
    flags = {"custom_rm_path": None, "rm_type": None, "rollout_max_response_len": 200}
    args, data = launch(start_router(engine).url, HOOKS, settings, **flags, partial_rollout=True)
    output = hooks.generate_rollout(args, 0, data)
    assert all(s.reward == -len(s.response) / 100 for s in flattened(output.samples))
    assert (output.metrics["rollout/scores/sums"], output.metrics["tools/add/calls"]) == (1, 4)

    state, closed = stock.GenerateState(args), []

    def abort(environment, a: task.Digit, b: task.Digit):
        """Add two digits."""
        state.aborted = not closed

    abort.__name__ = "add"
    monkeypatch.setattr(environments.Tally, "add", abort)
    monkeypatch.setattr(environments.Tally, "close", lambda own: closed.append(own))
    generate(args, sample := data.get_samples(1)[0][0])
    assert (sample.status, sample.response_length, len(closed)) == (Sample.Status.ABORTED, 0, 1)
    state.reset()
    generate(args, sample)
    assert (sample.reward < 0, len(set(closed))) == (True, 2)


def test_an_agents_sequences_become_samples_of_one_rollout_and_an_aborted_one_begins_anew(
    engine, start_router, launch, cluster, monkeypatch
):
    settings = {"agent": f"{agents.__name__}:delegating", "draft": {"time_share": 0}}
    flags = {"custom_rm_path": None, "rm_type": None, "rollout_max_response_len": 400}
    flags |= {"rewards_normalization": True, "grpo_std_normalization": True}
    flags |= {POST_PROCESS: POST_PROCESS_HOOK, "log_probs_chunk_size": -1, "entropy_coef": 0.1}
    flags["dynamic_sampling_filter_path"] = (
        "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
    )
    args, data = launch(start_router(engine).url, HOOKS, settings, **flags)
    output = hooks.generate_rollout(args, 0, data)
    samples = list(flattened(output.samples))
    firsts, others = samples[::2], samples[1::2]
    assert [s.rollout_id for s in others] == [s.rollout_id for s in firsts]
    assert (len({s.rollout_id for s in samples}), output.metrics["rollout/episodes"]) == (4, 4)
    tokens = sum(sum(sample.loss_mask) for sample in samples) / 4
    assert output.metrics["rollout/response_length"] == tokens
    assert output.metrics["rollout/scores/tokens"] == tokens
    rewards = torch.tensor([sample.reward for sample in firsts]).view(2, 2)
    expected = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    advantages = hooks.post_process_rewards(args, samples)[1]
    assert advantages == pytest.approx(expected.repeat_interleave(2).tolist(), abs=1e-4)
    here = (cluster[0], ray.get_runtime_context().namespace)
    layout = {"tp": 1, "cp": 1}
    ((masked, unmasked),) = on_ranks(1, score_with_slime, here, engine.tiny, args, samples, layout)
    assert masked < 1e-3 < unmasked

    state, result_of = stock.GenerateState(args), agents.result_of
    with monkeypatch.context() as patch:
        patch.setattr(agents, "result_of", lambda c: setattr(state, "aborted", 1) or result_of(c))
        generate(args, sample := data.get_samples(1)[0][0])
    assert (sample.status, sample.response_length, sample.reward) == (
        Sample.Status.ABORTED,
        0,
        None,
    )
    state.reset()
    assert generate(args, sample) is sample
    assert sample.metadata[METADATA_KEY]["scores"]["tokens"] > sum(sample.loss_mask) > 0


def test_slimes_seed_becomes_one_for_each_sample_and_turn_and_a_broken_step_raises(
    engine, launch, cluster, monkeypatch
):
    settings = {"environment": f"{environments.__name__}:Tally", "rollout": TOOLS["rollout"]}
    flags = {"custom_rm_path": None, "rm_type": None, "rollout_max_response_len": 200}
    args, data = launch(engine.url, HOOKS, settings, **flags)
    hooks._rollout_hooks = hooks.RolloutHooks(args)
    hooks._rollout_hooks.prepare(0)
    seeds, sample = [], EngineClient.sample

    def recorded(client, prompt, **sampling):
        seeds.append(sampling["sampling_seed"])
        return sample(client, prompt, **sampling)

    monkeypatch.setattr(EngineClient, "sample", recorded)
    monkeypatch.setattr(environments.Tally, "reset", lambda _, own: own.metadata.update(seen=True))
    first, second = (group[0] for group in data.get_samples(2))
    again, broken = deepcopy(first), deepcopy(first)
    for one in (first, second, again):
        generate(args, one, sampling_seed=42, temperature=0)
    assert (len(set(seeds[:4])), seeds[4:], first.metadata["seen"]) == (4, seeds[:2], True)
    monkeypatch.setattr(environments.Tally, "step", lambda *_: int("nine"))
    with pytest.raises(RewardError, match="invalid literal"):
        generate(args, broken, temperature=0)


def test_an_environments_reward_is_keyed_where_only_evaluations_have_a_key(engine, launch, cluster):
    settings = {"environment": f"{environments.__name__}:Tally", "rollout": TOOLS["rollout"]}
    flags = {"custom_rm_path": None, "rm_type": None, "eval_max_context_len": None}
    args, data = launch(engine.url, HOOKS, settings, **flags, eval_reward_key="sums")
    config = import_module("slime.utils.eval_config").EvalDatasetConfig
    sampling = {"n_samples_per_eval_prompt": 1, "temperature": 0, "top_p": 1.0, "top_k": -1}
    rows = {"path": args.prompt_data + "@[:1]", "input_key": "input", "label_key": "label"}
    args.eval_datasets = [config(name="held", max_response_len=200, **rows, **sampling)]
    assert hooks.generate_rollout(args, 0, data, evaluation=True).data["held"]["rewards"] == [1]


def test_a_failed_sample_is_not_trained_on_and_moves_no_advantage(
    engine, start_router, launch, cluster
):
    args, data = launch(
        start_router(engine).url, HOOKS, TOOLS, rollout_batch_size=1, over_sampling_batch_size=1
    )
    (group,) = data.get_samples(1)
    group[0].prompt = "7" * 2000
    data.add_samples([group])
    ((failed, sound),) = hooks.generate_rollout(args, 0, data).samples
    assert (failed.status, failed.remove_sample, failed.loss_mask) == (
        Sample.Status.FAILED,
        True,
        [0],
    )
    assert failed.reward == sound.reward > 0

    failed.prompt = sound.prompt  # as when its group comes back from the buffer
    generate(args, failed)
    assert (failed.remove_sample, failed.reward, any(failed.loss_mask)) == (
        False,
        len(failed.response),
        True,
    )
    for sample in (group := data.get_samples(1)[0]):
        sample.prompt = "7" * 2000
    generate(args, group[0])
    with pytest.raises(TaskError, match="leaves no room"):
        generate(args, group[1])


def test_an_evaluation_set_has_its_own_template_settings_and_stops(engine, launch, cluster):
    args, data = launch(engine.url, HOOKS, TOOLS, eval_max_context_len=None)
    config = import_module("slime.utils.eval_config").EvalDatasetConfig
    common = {"path": args.prompt_data + "@[:1]", "input_key": "input", "label_key": "label"}
    common |= {"n_samples_per_eval_prompt": 1, "temperature": 0, "top_p": 1.0, "top_k": -1}
    own = {
        "apply_chat_template_kwargs": {"chat_template": "Own. " + CHAT_TEMPLATE},
        "stop": ["<tool"],
    }
    args.eval_datasets = [
        config(name=name, max_response_len=96, **common, **settings)
        for name, settings in (("plain", {}), ("own", own))
    ]
    sets = hooks.generate_rollout(args, 0, data, evaluation=True).data
    (plain,), (stopped,) = sets["plain"]["samples"], sets["own"]["samples"]
    decode = stock.GenerateState(args).tokenizer.decode
    assert [decode(s.tokens).startswith("Own. ") for s in (plain, stopped)] == [False, True]
    assert ("</tool_call>" in plain.response, "<tool" in stopped.response) == (True, True)
    assert ("{" in stopped.response, stopped.status) == (False, Sample.Status.COMPLETED)


@pytest.mark.parametrize("mode", ["colocated", "disaggregated", "tools"])
def test_a_launch_script_differs_from_slimes_in_at_most_10_lines(qwen3, tmp_path, mode):
    original = Path(stock.__file__).parents[2] / "scripts" / "run-qwen3-4B.sh"
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / original.name).write_text(original.read_text())
    config = for_tiny(f"slime-qwen3-8b{'-tools' * (mode == 'tools')}.yaml", qwen3, tmp_path)
    script = Path(__file__).parents[2] / "examples" / "slime" / "run-qwen3-8b.sh"
    subprocess.run([script, tmp_path, mode, config], check=True)

    written = tmp_path / "scripts" / "run-qwen3-8B-specroll.sh"
    subprocess.run(["bash", "-n", written], check=True)
    old, new = original.read_text().splitlines(), written.read_text().splitlines()
    assert len(set(new) - set(old)) <= 10
    assert ("--colocate" in written.read_text()) == (mode != "disaggregated")
    assert f"-- specroll slime-run {config} -- python3 train.py" in written.read_text()
