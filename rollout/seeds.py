"""Makes the seeds of episodes."""

import secrets

import xxhash

_BITS = 52
"""So that a reader of JSON who takes numbers as doubles gets them exactly."""


def random_seed() -> int:
    return secrets.randbits(_BITS)  # a user's code may seed `random`


def derived_seed(seed: int, *place: int | str) -> int:
    """Returns the seed for one of many places, such as a rollout's prompts."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, (seed, *place))).encode()) >> (64 - _BITS)
