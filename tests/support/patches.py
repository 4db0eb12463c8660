"""Changes that a test makes inside an engine before it starts."""

import os
import time


def unset_staging_dir():
    del os.environ["SPECROLL_STAGING_DIR"]


def sample_greedily():
    from sglang_bridge.cpu import sampling

    sampling.HOOKS.clear()


def pose_as_old_sglang():
    from sglang.srt.entrypoints import http_server

    from sglang_bridge.plugin import queries

    http_server.__version__ = queries.sglang_version = "0.5.14"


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
        print("compiling a grammar", flush=True)
        time.sleep(3)
        return compile_regex(backend, pattern)

    Backend.dispatch_regex = slowly


def log_post_processing():
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod as Method

    def log(method, layer):
        print("post-processing a layer", flush=True)

    Method.process_weights_after_loading = log


def log_verify_steps():
    """Prints the tokens that each request emits in each verify step."""
    from sglang_bridge.cpu import sampling

    target = "speculative.eagle_utils.verify_tree_greedy_func"
    verify = sampling.HOOKS[target]

    def logged(original, **step):
        result = verify(original, **step)
        for nodes in step["accept_index"]:
            print("emitted", step["predicts"][nodes[nodes >= 0].long()].tolist(), flush=True)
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
    from sglang_bridge.plugin.models import LiveEagle3

    LiveEagle3.load = lambda draft, tensors: None
