"""The problems and the reward of reasoning.yaml.

The problems are the GSM-Symbolic variants of GSM8K (Cobbe et al., 2021; Mirzadeh et al., 2024) that
the reasoning-gym package generates.
"""

import re
import sys
from importlib.util import find_spec, module_from_spec
from random import Random

from specroll import Trajectory

_VARIANTS = 6


def problems() -> list[dict[str, str]]:
    """Returns variants of each problem side by side, so that a slice holds out whole problems."""
    if not (package := find_spec("reasoning_gym")):
        raise ImportError("Run `pip install reasoning-gym`, or `make install` in a clone")
    # Skip the package's `__init__`, whose other tasks need a C compiler to install.
    sys.modules.setdefault(package.name, module_from_spec(package))
    from reasoning_gym.arithmetic.gsm_symbolic import gsm_symbolic as gsm

    generators = gsm.GSMSymbolicDataset(gsm.GSMSymbolicDatasetConfig(seed=0)).generators
    random = Random(0)
    variants = (generators[n](random, 1.0) for n in gsm.tasks_ok for _ in range(_VARIANTS))
    return [{"prompt": variant["question"], "label": variant["answer"]} for variant in variants]


def reward(episode: Trajectory) -> float:
    """Gives 1 for the right last number, and 0.2 for an answer that ends in `The answer is N`."""
    answer = episode.answer.replace(",", "")
    numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", answer)
    if episode.status != "completed" or not numbers:
        return 0.0
    is_right = float(numbers[-1]) == float(episode.label.replace(",", ""))
    return is_right + 0.2 * bool(re.search(r"[Tt]he answer is\W*[0-9.]+\W*$", answer))
