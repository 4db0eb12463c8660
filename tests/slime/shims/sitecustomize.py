"""Lets the checkouts of slime 0.3.1 and miles run on later libraries than their images have.

A rehearsal runs this in each of its processes, as it would a user's own `sitecustomize`.
"""

import sys
import typing
from functools import partialmethod
from types import SimpleNamespace

import typing_extensions

from specroll.rehearsal.cpu.import_hooks import PatchingFinder, in_slime_and_miles
from tests.support.patches import sessions_are_optional


def take_server_args_for_a_dataclass(sglang_engine):
    import msgspec

    sglang_engine.dataclasses = SimpleNamespace(fields=msgspec.structs.fields)


def initialize_for_numpy_2_and_megatron_0_20(initialize):
    from megatron.training import argument_utils, global_vars

    def set_args(args):
        args.moe_use_legacy_grouped_gemm = False  # which slime reads, and Megatron has dropped
        args.ckpt_assume_constant_structure = False  # which now needs nvidia-resiliency-ext
        global_vars.set_args(args)
        global_vars.set_run_config(argument_utils.pretrain_cfg_container_from_args(args))

    initialize.set_args = set_args
    initialize.np = SimpleNamespace(__version__="1.", random=initialize.np.random)


def forward_the_collectives_of_torch_2_13(reloadable):
    names = ("all_gather_single", "reduce_scatter_single")
    for name in (*names, *(f"{name}_coalesced" for name in names), "all_to_all_single"):
        method = partialmethod(reloadable.ReloadableProcessGroup._fwd, name)
        setattr(reloadable.ReloadableProcessGroup, name, method)


def patch_sglang_as_slime_does(_):
    if "slime" in sys.modules:  # miles opens sessions
        sessions_are_optional()


PATCHES = {
    **in_slime_and_miles("backends.sglang_utils.sglang_engine", take_server_args_for_a_dataclass),
    **in_slime_and_miles("utils.reloadable_process_group", forward_the_collectives_of_torch_2_13),
    "slime.backends.megatron_utils.initialize": initialize_for_numpy_2_and_megatron_0_20,
    "sglang.srt.managers.scheduler_components.weight_updater": patch_sglang_as_slime_does,
}

typing.override = typing_extensions.override  # megatron-core 0.20 is made for Python 3.12
sys.meta_path.insert(0, PatchingFinder({}, PATCHES))
