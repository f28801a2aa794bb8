"""Turns the states that earlier releases saved into today's format. Users still have them."""

from collections.abc import Mapping
from typing import Any

from ddpm_prep._core import rules
from ddpm_prep._core.info import ModelInfo
from ddpm_prep.errors import InvalidInput

STATE_FORMAT = 3


def check_format(state: object) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if version not in range(1, STATE_FORMAT + 1):
        raise InvalidInput(
            f"cannot resume: the state has format_version={rules.brief(version)}, "
            f"this release reads 1 to {STATE_FORMAT}; pass the result of stream.state_dict()"
        )


def upgrade_batches(state: Mapping[str, Any], model: ModelInfo | None) -> Mapping[str, Any]:
    """A state of `Client.batches`. Formats 2 and 3 are the same.

    Format 1 has no timestep weights, and its fingerprint covers only the denoiser's weights.
    """
    if state["format_version"] > 1:
        return state
    upgraded = {"timestep_weights": None, **state}
    if model and upgraded.get("source_fingerprint") == model.fingerprint:
        upgraded["source_fingerprint"] = model.full_fingerprint
    return upgraded


def upgrade_prepare_each(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state of `Client.prepare_each`, which began with format 2.

    Format 2 counts what was consumed, but does not say which samples those were. Its `loader` key
    holds either the loader's own state or the random states.
    """
    if state["format_version"] > 2:
        return state
    if missing := [name for name in ("items", "ending", "loader") if name not in state]:
        raise InvalidInput(f"cannot resume: the state lacks {', '.join(missing)}")
    is_stateful = state.get("loader_is_stateful")
    stage = "in_epoch" if state["items"] else "before_epoch"
    return {
        **state,
        "timestep_range": None,
        "stage": "after_last_item" if state["ending"] else stage,
        "resumes_by": "own_state" if is_stateful else "count",
        "loader": state["loader"] if is_stateful else None,
        "random_states": None if is_stateful else state["loader"],
        "order": None,
        "checksums": None,
        "round": [],
    }
