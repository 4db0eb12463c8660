"""The plugin's batched top-p supports, against the functions in the patches of a slime checkout."""

import re
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from sglang_bridge.plugin import slime_top_p
from tests.support import mock_device

slime = pytest.importorskip("slime", reason="needs a checkout of slime on PYTHONPATH")

pytestmark = pytest.mark.slime
PATCHES = sorted(Path(slime.__file__).parents[1].glob("docker/patch/*/sglang-top_p.patch"))
TOP_K_ALL = 1 << 30


def functions_in(patch):
    """Returns a module of the functions that a patch adds in one block."""
    block = re.search(r"^\+def _top_p_filter_rows.*\n(\+.*\n)+", patch.read_text(), re.MULTILINE)
    sys.modules["patched"] = module = ModuleType("patched")
    vars(module).update(torch=torch, TOP_K_ALL=TOP_K_ALL)
    exec("from __future__ import annotations\n" + re.sub(r"(?m)^\+", "", block[0]), vars(module))
    return module


def step(device, rows, wanted_share):
    torch.manual_seed(0)

    def among(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    tensors = {
        "probs": (3 * torch.randn(rows, 500)).round().softmax(-1),  # with many ties
        "top_ks": among(TOP_K_ALL, 1, 20),
        "top_ps": among(1.0, 0.95, 0.3),
        "min_ps": among(0.0, 0.1),
        "request_mask": torch.rand(rows) < wanted_share,
    }
    needs = {"need_top_p_sampling": True, "need_min_p_sampling": True}
    return {name: tensor.to(device) for name, tensor in tensors.items()} | needs


def reported(device, patch, is_hooked, rows, wanted_share):
    """Returns a step's supports and their log-probs, and how often the host waited."""
    module, given = functions_in(patch), step(device, rows, wanted_share)
    hooks = {
        "get_top_p_token_ids_from_probs": slime_top_p._supports,
        "attach_top_p_log_probs": slime_top_p._attach_log_probs,
    }
    find, attach = (
        partial(hook, original) if is_hooked and original else original
        for hook, original in zip(hooks.values(), map(vars(module).get, hooks), strict=True)
    )
    sampled = given["probs"].cpu().multinomial(1)[:, 0].to(device)
    mock_device.host_syncs.clear()
    output = SimpleNamespace(next_token_top_p_token_ids=find(**given))
    if attach and (supports := output.next_token_top_p_token_ids):
        has_support = torch.tensor([ids is not None for ids in supports]).to(device)
        attach(output, given["probs"].log(), sampled, has_support)
    waits = len(mock_device.host_syncs)
    found = {
        name: each and [None if row is None else (row.dtype, row.tolist()) for row in each]
        for name, each in vars(output).items()
    }
    return found, waits


def all_cases(device, patch):
    sizes = [(8, 0.0), (8, 1.0), (256, 0.6)]
    return [[reported(device, patch, hooked, *size) for hooked in (False, True)] for size in sizes]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.parent.name)
def test_supports_are_slimes_and_the_host_waits_as_often_for_any_number_of_rows(patch):
    cases = mock_device.on_mock_device(all_cases, patch)
    for (theirs, _), (ours, _) in cases:
        assert ours == theirs
    _, (_, (_, few_rows)), ((_, their_waits), (_, many_rows)) = cases
    assert few_rows == many_rows <= 8 < 256 < their_waits
