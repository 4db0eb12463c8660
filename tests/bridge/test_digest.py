import random

import numpy as np
import pytest
import torch
import xxhash

from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.validate import WeightMismatchError, peaks

DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64]


def samples():
    generator = torch.Generator().manual_seed(0)
    for shape in [(), (1,), (7,), (1018,), (509, 8), (333, 64), (3, 129, 700), (4300, 509)]:
        for dtype in DTYPES:
            yield (100 * torch.randn(shape, generator=generator)).to(dtype)


def in_plain_integers(tensor):
    """The definition, with no torch kernel in it."""
    raw = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    whole = len(raw) // 4072 * 4072
    rows = np.frombuffer(raw[:whole], "<u8").reshape(-1, 509).tolist()
    sums = [sum(line) % 2**64 for line in [*rows, *zip(*rows, strict=True)]]
    summary = b"".join(total.to_bytes(8, "little") for total in sums) + raw[whole:]
    return xxhash.xxh3_64_hexdigest(summary, seed=len(raw))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_device_gives_the_defined_value(device):
    assert digests(t.to(device) for t in samples()) == [in_plain_integers(t) for t in samples()]


def test_strides_and_alignment_do_not_matter():
    base = torch.randn(200, 301, generator=torch.Generator().manual_seed(0)).bfloat16()
    views = [base[:, 100:], base.t(), base[1:], base.flatten()[3:], base[:1, 5], base[::2]]
    copies = [torch.tensor(view.tolist(), dtype=view.dtype) for view in views]
    assert digests(views) == digests(copies)


def test_accidents_change_it():
    rng, base = random.Random(0), torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    variants = [base, -base, base.t(), base.flip(0), base.roll(1, 0), base.roll(2, 1), base[:-1]]
    variants += [
        base.roll(1018),
        base.view(2, 128, 2, 256).flip(0, 2),
        0 * base,
        torch.zeros(255, 512),
    ]
    for bit in rng.sample(range(8 * base.nbytes), 100):
        variants.append(base.clone())
        variants[-1].view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    for _ in range(100):
        rows, swapped = rng.sample(range(256), 2), base.clone()
        swapped[rows] = base[rows[::-1]]
        if not any(map(swapped.equal, variants[111:])):
            variants.append(swapped)
    assert len(set(digests(variants))) == len(variants)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_the_peak_of_fp8_is_that_of_its_values(dtype):
    for other in (0x01, 0x81, 0x40):
        for byte in range(256):
            tensor = torch.tensor([other, byte, other], dtype=torch.uint8).view(dtype)
            if tensor.float().isfinite().all():
                assert peaks({"w": tensor}) == {"w": tensor.float().abs().max().item()}
            else:
                with pytest.raises(WeightMismatchError, match="w holds NaN or infinity"):
                    peaks({"w": tensor})
