"""Long sequences are cut to windows, so that a round sees many."""

from dataclasses import replace
from random import Random

import pytest
import torch

from draft import Features, TokenMasks
from draft.capture.hf import HuggingFaceTarget
from draft.features import FeatureBuffer, Window
from draft.windows import WindowChooser, window_rows
from tests.support.tiny import LOSS_CONFIG, features_of


def test_a_window_is_a_run_with_a_sample_of_all_before_it():
    random = Random(0)
    for _ in range(300):
        length, size = random.randint(2, 300), random.randint(2, 80)
        first = random.randrange(1, length)
        rows = window_rows(length, size, first, random)
        assert len(rows) == min(length, size)
        assert rows.diff().min() > 0 <= rows[0]
        assert min(length - 1, first) <= rows[-1] < length

        tokens, sampled = 1000 + torch.arange(length), torch.arange(first, length)
        window = Window.of(tokens, sampled, rows)
        assert window.tokens[1:].equal(tokens[rows[:-1] + 1][: max(0, len(window.tokens) - 1)])
        assert rows[window.sampled].equal(sampled[window.chosen])
        assert rows[window.sampled - 1].equal(sampled[window.chosen] - 1)


@pytest.mark.parametrize("hidden_size", [2048, 4096, 5120, 7168])
def test_a_rollout_of_long_responses_gives_windows_from_all_over(hidden_size):
    room = 2**31 // (4 * hidden_size * 2)
    chooser = WindowChooser(room, 256, one_whole=True)
    for number in range(256):
        chooser.offer(number, 16_000)
    assert 0.9 * room < sum(map(len, chooser.kept.values())) <= room
    assert len(chooser.kept) >= 32
    assert len({number // 8 for number in chooser.kept}) > 16  # of the 32 prompts
    assert {int(rows[-1]) // 4000 for rows in chooser.kept.values()} == {0, 1, 2, 3}


def test_what_fits_is_kept_whole_and_what_never_could_is_cut():
    chooser = WindowChooser(65_000, 4)
    for number in range(4):
        chooser.offer(number, 16_000)
    assert [len(rows) for rows in chooser.kept.values()] == [16_000] * 4

    (first := WindowChooser(100, None)).offer("oversize", 5000)
    assert len(first.kept["oversize"]) == 100


def test_the_buffer_shortens_long_sequences_before_it_drops_any():
    tokens, sampled = torch.arange(16_000), torch.arange(100, 16_000)
    states = tokens[:, None].float().expand(-1, 32)
    one = Features(tokens, states, sampled, states[sampled - 1], TokenMasks.unconstrained(15_900))
    buffer = FeatureBuffer(8 * one.nbytes)
    for _ in range(60):
        buffer.add(replace(one))
    assert len(buffer.items) == 60
    assert sum(item.nbytes for item in buffer.items) <= 8 * one.nbytes
    for item in buffer.items:  # each state and token says where it came from
        assert item.aux[:, 0].long().equal(item.positions)
        assert item.tokens[1:].equal(item.positions[:-1] + 1)
        assert item.final[:, 0].long().equal(item.tokens[item.sampled] - 1)


def test_the_draft_sees_a_window_at_its_true_positions(qwen3):
    target, draft = HuggingFaceTarget(qwen3.load()), qwen3.load_draft()
    tokens = torch.randint(3, 333, (40,), generator=torch.Generator().manual_seed(0))
    tokens[20:] = draft.vocab.token_ids[:20]
    whole, replay = (
        features_of(target, (2, 4, 5), tokens, 21),
        draft.replay(target, LOSS_CONFIG),
    )

    def losses(positions):
        return replay.measure(replace(whole, positions=positions), whole.anchors)[1]

    rows = torch.arange(40)
    # Rotary attention depends on distances alone, so only a gap may change it.
    torch.testing.assert_close(losses(rows + 500), losses(None), atol=1e-3, rtol=1e-3)
    assert (losses(rows + 500 * (rows >= 15)) - losses(None)).abs().max() > 0.01
