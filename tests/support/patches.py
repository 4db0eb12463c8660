"""Changes that a test makes inside an engine before it starts."""

import os
import time
from importlib.metadata import version

# Tests run this version as slime 0.4.0 does: patched, and pushed to with no update session.
IS_SLIMES_SGLANG = version("sglang") == "0.5.21"


def _log(*words):
    """In one write, since the engine's other processes write to the same log."""
    os.write(1, f"\n{' '.join(map(str, words))}\n".encode())


def unset_staging_dir():
    del os.environ["SPECROLL_STAGING_DIR"]


def use_the_host_loops():
    """A tiny model's tensors are otherwise too small for them."""
    from sglang_bridge.weights import host_loops

    sums_after, host_loops.LEAST_BYTES = host_loops.sums_after, 1
    host_loops.sums_after = lambda *arguments: _log("one-pass") or sums_after(*arguments)


def verify_as_on_a_gpu():
    """Under coupled sampling, the plugin then draws for all nodes at once."""
    from sglang_bridge.cpu import sampling

    sampling.HOOKS.clear()


def allow_deterministic_inference():
    """A CPU has none of its kernels."""
    from sglang.srt import batch_invariant_ops, server_args

    batch_invariant_ops.enable_batch_invariant_mode = lambda: None
    server_args.DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append("torch_native")


def sample_greedily():
    from sglang_bridge.plugin import coupling

    verify_as_on_a_gpu()
    del coupling.SPARABLE_HOOKS["speculative.eagle_utils.verify_tree_greedy_func"]


def resample_from_the_target():
    """The usual mistake in rejection sampling, which favours what the draft proposes."""
    from sglang_bridge.cpu import sampling

    sampling._residual = lambda target, draft: target


def misreport_the_proposal():
    """The draft takes its likeliest tokens, and verification is told that it sampled them."""
    from sglang_bridge import proposer

    proposer.draw = lambda probs, noise, is_greedy: probs.argmax(1)


def break_the_proposal():
    """As an op would that is wrong on some device."""
    from sglang_bridge import proposer

    proposer.propose = lambda *arguments: None


def lose_a_hook_of_the_proposal():
    from sglang_bridge.plugin import proposals

    proposals.SPARABLE_HOOKS["speculative.eagle_worker_v2.EagleDraftWorker.moved"] = print


def sample_too_hot():
    """The log-probs are still those of the right temperature."""
    from sglang_bridge.cpu import sampling

    truncated = sampling._truncated
    sampling._truncated = lambda probs, *limits: truncated((probs.log() / 1.5).softmax(0), *limits)


def pose_as_old_sglang():
    from sglang.srt.entrypoints import http_server

    from sglang_bridge.plugin import queries

    http_server.__version__ = queries.sglang_version = "0.5.14"


def sessions_are_optional():
    """As slime's patch makes them, since slime opens none."""
    from sglang.srt.managers.scheduler_components import weight_updater

    def with_or_without_one(update):
        def handle(manager, request):
            if manager._session is not None:
                return update(manager, request)
            manager._session = weight_updater._WeightUpdateSession(selector=request.selector)
            try:
                return update(manager, request)
            finally:
                manager._session = None

        return handle

    manager = weight_updater.SchedulerWeightUpdaterManager
    for name in ("update_weights_from_tensor", "update_weights_from_distributed"):
        setattr(manager, name, with_or_without_one(getattr(manager, name)))


def lose_a_hook():
    """As when SGLang has moved a function. The stock launcher would carry on."""
    from sglang_bridge import hooks

    failed = hooks.failed

    def none_at_start():
        hooks.failed = failed
        return []

    hooks.wrap({"managers.scheduler.Scheduler.no_such_method": print})
    hooks.failed = none_at_start


def compile_grammars_slowly():
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend as Backend

    compile_regex = Backend.dispatch_regex

    def slowly(backend, pattern):
        _log("compiling a grammar")
        time.sleep(3)
        return compile_regex(backend, pattern)

    Backend.dispatch_regex = slowly


def log_post_processing():
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod as Method

    def log(method, layer):
        _log("post-processing a layer")

    Method.process_weights_after_loading = log


def log_verify_steps():
    """Prints the tokens that each request emits in each verify step."""
    from sglang_bridge.cpu import sampling

    target = "speculative.eagle_utils.verify_tree_greedy_func"
    verify = sampling.HOOKS[target]

    def logged(original, **step):
        result = verify(original, **step)
        for nodes in step["accept_index"]:
            _log("emitted", step["predicts"][nodes[nodes >= 0].long()].tolist())
        return result

    sampling.HOOKS[target] = logged


def ignore_grammars():
    """As behind a proxy that drops them."""
    from sglang.srt.constrained.grammar_manager import GrammarManager

    GrammarManager.process_req_with_grammar = lambda manager, request: False


def simulate_acceptance():
    from sglang.srt.speculative import eagle_utils, spec_utils

    os.environ["SGLANG_SIMULATE_ACC_LEN"] = "3"
    eagle_utils.SIMULATE_ACC_LEN = spec_utils.SIMULATE_ACC_LEN = 3.0  # read when it was imported


def skip_pushed_drafts():
    """As when SGLang's loader doesn't know a draft's names."""
    from sglang_bridge.plugin.eagle3 import LiveEagle3

    LiveEagle3.load = lambda draft, tensors: None


def cross_check_layouts():
    """Refuses a traced layout that a table of SGLang's layers does not agree with."""
    from sglang_bridge.plugin import layout
    from tests.support import layout_by_table

    trace_rank = layout.trace_rank

    def place(shard, view):
        whole = (shard.start, shard.stop) == (0, shard.full_shape[shard.dim])
        span = None if whole else (shard.dim, shard.start, shard.stop)
        return shard.name, shard.full_shape, span, view.data_ptr(), view.shape

    def checked(model, specs, target):
        tracing = trace_rank(model, specs, target)
        names = {name: name for name, _ in model.named_parameters()}
        by_table = layout_by_table.trace(model, names, static_experts=True).views
        ours = {place(shard, region.view()) for shard, region in tracing.shards}
        assert ours == {place(shard, view) for shard, view in by_table if view.numel()}
        return tracing

    layout.trace_rank = checked


def lose_weights_in_an_offload():
    """As the memory saver does on a GPU, where SGLang puts back only the target's buffers."""
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop

    from sglang_bridge.plugin import speculation

    def pause(adapter, tag):
        models = [runner.model for runner in speculation.runners]
        for model in models if tag == "weights" else ():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data.zero_()

    _TorchMemorySaverAdapterNoop.pause = pause


def leave_derived_tensors_stale():
    """As a loader would that forgets to derive MLA's absorbed matrices after an update."""
    from sglang_bridge.plugin.live_model import LiveModel

    load = LiveModel.load

    def load_alone(model, tensors):
        attention = model.module.model.layers[0].self_attn
        before = attention.w_kc.clone()
        load(model, tensors)
        attention.w_kc.copy_(before)

    LiveModel.load = load_alone


def repack_a_projection():
    """As a kernel does that wants its weights in another order."""
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod as Method

    def repack(method, layer):
        if type(layer).__name__ == "RowParallelLinear" and layer.weight.shape == (64, 64):
            layer.weight.data.copy_(layer.weight.data.T.clone())

    Method.process_weights_after_loading = repack


def retract_often():
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 5


def log_meter():
    """Logs what the meter is told, and how a plain pass's logits differ from its verify pass's."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    from sglang_bridge.savings import SavingsMeter

    forward, add, plain = ModelRunner.forward, SavingsMeter.add, []

    def comparing(runner, batch, *args, **kwargs):
        output = forward(runner, batch, *args, **kwargs)
        logits = output.logits_output.next_token_logits
        if plain:
            error = logits[:: batch.spec_info.draft_token_num] - plain.pop()
            _log("plain-error", error.abs().max().item())
        elif batch.forward_mode.is_decode() and not runner.is_draft_worker:
            plain.append(logits.clone())
        return output

    def logging(meter, accepted, *step):
        _log("metered-tokens", len(accepted) + sum(accepted.values()))
        *_, sampling_s, rows_s = step
        _log("sampling-s", sampling_s)
        if rows_s is not None:
            _log("rows-s", rows_s)
        add(meter, accepted, *step)

    ModelRunner.forward, SavingsMeter.add = comparing, logging
