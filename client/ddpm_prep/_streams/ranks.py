"""Which rank this process is, and which part of each global batch is therefore its own."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from ddpm_prep._core import rules
from ddpm_prep.errors import Error, InvalidInput

_REMEMBERED_SEEDS = 1024


@dataclass(frozen=True)
class Share:
    """The `batch_size` samples that one of `world_size` ranks gets at each step."""

    batch_size: int
    rank: int
    world_size: int
    is_detected: bool = field(default=False, compare=False)  # The user gave no world_size.

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def first_position(self, step: int) -> int:
        """The position of this rank's first sample at `step`. docs/seeds.md defines positions."""
        first = step * self.global_batch_size + self.rank * self.batch_size
        rules.check_positions(first, self.batch_size)
        return first

    def check_is_current(self) -> None:
        """Raise if more ranks have started since. They would all get the same images and noise."""
        _, world_size = _detect() if self.is_detected else (None, None)
        if world_size is not None and world_size > self.world_size:
            raise Error(
                f"this stream was made for world_size={self.world_size}, before the {world_size} "
                "ranks existed, so they would get the same noise. Make it after "
                "init_process_group or Accelerator(), or in Lightning's train_dataloader; or else "
                "pass rank and world_size"
            )


class StepHistory:
    """Notices when `prepare` gets a smaller batch than at the last step, which repeats noise."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, Share]] = {}  # each seed's last step and share

    def check(self, seed: int, step: int, share: Share) -> None:
        last_step, last = self._latest.get(seed, (step, share))
        used = (last_step + 1) * last.global_batch_size
        if step == last_step + 1 and step * share.global_batch_size < used:
            raise InvalidInput(
                f"step {step} has {share.batch_size} samples on {share.world_size} ranks, but step "
                f"{last_step} had {last.batch_size} on {last.world_size}, so it would repeat "
                f"earlier noise; for a short batch pass batch_size={last.batch_size}, and "
                "otherwise use another seed"
            )

    def record(self, seed: int, step: int, share: Share) -> None:
        if len(self._latest) >= _REMEMBERED_SEEDS and seed not in self._latest:
            self._latest = {}
        self._latest[seed] = step, share


def find_share(batch_size: int, rank: int | None, world_size: int | None) -> Share:
    """Fill in what is not given from torch.distributed, else from RANK and WORLD_SIZE."""
    detected_rank, detected_world_size = _detect()
    is_detected = world_size is None
    if world_size is None:
        world_size = 1 if detected_world_size is None else detected_world_size
    world_size = rules.integer("world_size", world_size, 1, 2**31)
    if rank is None:
        # With several ranks an unknown rank stays None and is refused: guessing shares noise.
        rank = 0 if world_size == 1 else detected_rank
    return Share(
        rules.integer("batch_size", batch_size, 1, 2**31),
        rules.integer("rank", rank, 0, world_size - 1),
        world_size,
        is_detected,
    )


def can_vote(share: Share) -> bool:
    """Whether the ranks of `share` are those of a torch process group."""
    group = _process_group()
    return share.world_size > 1 and group is not None and group.get_world_size() == share.world_size


def all_agree(share: Share, vote: bool) -> bool:
    """Whether every rank votes yes. All of them must call this, if they `can_vote`."""
    if not can_vote(share):
        return vote
    votes = [False] * share.world_size
    _process_group().all_gather_object(votes, vote)
    return all(votes)


def _detect() -> tuple[int | None, int | None]:
    if group := _process_group():
        return group.get_rank(), group.get_world_size()
    return _from_environment("RANK"), _from_environment("WORLD_SIZE")


def _process_group() -> Any:
    """The module torch.distributed, or None if it has no ranks. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    is_ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_ready else None


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return rules.integer(name, int(text) if text.isdecimal() else text) if text else None
