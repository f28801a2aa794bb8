"""Decides which of a stream's steps share a forward pass, if its model has `look_ahead`.

The steps are divided into rounds. Within a round, the steps that are alike (as those of one bucket
size are) form a block, which is one request. A round ends when one of its blocks is full.

A sample's last bits depend on the size of its block and on its row there. So rounds follow from the
steps alone, never from timing, and a stream that starts in the middle of a round pads its blocks to
the size that they would have had.
"""

from typing import Any, NamedTuple

from ddpm_prep._core import rules
from ddpm_prep.errors import InvalidInput

# Steps of many sizes, or steps that need no denoiser, fill blocks slowly. To bound the memory, a
# round ends anyway when it has this many blocks' worth of samples.
_MOST_BLOCKS_IN_A_ROUND = 4


class Member(NamedTuple):
    """One step of a round."""

    key: str  # Steps with equal keys form a block. A step with the key "" goes alone.
    samples: int


Round = tuple[Member, ...]  # the steps so far, in order


def write(members: Round) -> list[list[Any]]:
    """A round as a saved state holds it."""
    return [list(member) for member in members]


def read(saved: Any) -> Round:
    try:
        return tuple(Member(str(key), rules.integer("", samples, 1)) for key, samples in saved)
    except (TypeError, ValueError):
        raise InvalidInput("cannot resume: the state's round is damaged") from None


def samples_in_block(members: Round, key: str) -> int:
    return sum(member.samples for member in members if member.key == key)


def is_complete(members: Round, block_samples: int, most_steps: int | None) -> bool:
    """Whether the round ends with its last step, since another like it would not fit."""
    last = members[-1]
    if not any(member.key for member in members) or len(members) == most_steps:
        return True
    in_all = sum(member.samples for member in members)
    if in_all + last.samples > _MOST_BLOCKS_IN_A_ROUND * block_samples:
        return True
    return bool(last.key) and samples_in_block(members, last.key) + last.samples > block_samples


def steps_per_round(samples: int, block_samples: int, most_steps: int | None) -> int:
    """The length of every round of a stream whose steps are all alike."""
    steps = max(1, block_samples // samples)
    return min(steps, most_steps or steps)
