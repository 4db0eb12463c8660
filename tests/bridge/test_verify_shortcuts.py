"""Top-p under the shortcuts that SGLang can take on a GPU, whose Python parts run without one."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

pytestmark = [pytest.mark.contract, pytest.mark.sglang("has_post_verify_graphs")]


@pytest.fixture
def hooks():
    from sglang_bridge.plugin import supports

    return {target.rpartition(".")[2]: hook for target, hook in supports.HOOKS.items()}


def batch_of_one(top_p):
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.sampling.sampling_batch_info import SamplingFacts

    sampling = SimpleNamespace(
        facts=SamplingFacts(),
        sampling_mask_batch_indices=torch.tensor([0]) if top_p < 1 else None,
        sampling_mask_top_ks=[4],
        sampling_support_logprobs_capture_indices=None,
        temperatures=torch.ones(1, 1),
        top_ks=torch.tensor([4]),
        top_ps=torch.tensor([top_p]),
    )
    mode = ForwardMode.TARGET_VERIFY
    return Mock(sampling_info=sampling, forward_mode=mode, seq_lens=[5], hisparse_coordinator=None)


def test_a_graph_can_be_captured_through_the_hook(hooks, monkeypatch):
    from sglang.srt.speculative import eagle_post_verify_graphs as graphs

    stock = Mock()
    monkeypatch.setattr(graphs, "eagle_sample", partial(hooks["eagle_sample"], stock))
    assert graphs._sample(Mock(staged=defaultdict(Mock)), None) is stock.return_value


@pytest.mark.parametrize(("top_p", "is_replayed"), [(1.0, True), (0.8, False)])
def test_no_graph_is_replayed_in_place_of_the_cut(hooks, top_p, is_replayed):
    from sglang.srt.speculative.eagle_post_verify_graphs import EaglePostVerifyGraphs

    chain = Mock(topk=1, draft_probs=None)
    key = hooks["_key"](EaglePostVerifyGraphs._key, None, batch_of_one(top_p), chain, Mock(), True)
    assert (key is not None) == is_replayed


def test_a_share_of_the_vocabulary_is_gathered_before_the_cut(hooks):
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    whole, batch = torch.tensor([[0.1, 0.3, 0.55, 0.05]]).log(), batch_of_one(0.8)
    share, layout = whole[:, :2].clone(), Mock(to_full=Mock(return_value=whole))
    output = LogitsProcessorOutput(next_token_logits=share, next_token_logits_layout=layout)
    stock = Mock(return_value=(torch.tensor([2]), torch.tensor([1]), torch.tensor([[0]])))

    hooks["eagle_sample"](stock, Mock(draft_token_num=1), batch, output, share, batch.sampling_info)

    assert stock.call_args.args[3].isfinite().tolist() == [[False, True, True, False]]
    assert output.sampling_mask_output.selected_logprobs.exp().item() == pytest.approx(0.55 / 0.85)
