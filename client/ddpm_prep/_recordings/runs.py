"""What a recording is of, and whether a stream is that same run."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ddpm_prep._batches.batch import Batch, take_apart
from ddpm_prep._core import rules
from ddpm_prep._streams.cursor import Cursor
from ddpm_prep._streams.epochs import random_states
from ddpm_prep._streams.loader import LoaderStream
from ddpm_prep.errors import InvalidInput


def another_run(folder: Path, difference: str) -> InvalidInput:
    return InvalidInput(
        f"{folder} holds a recording of another run: {difference}",
        "Nothing was changed. Record into another folder, or delete this one.",
    )


def state_of(batches: object) -> dict[str, Any] | None:
    """A stream's state. None for any other iterable, and for a state that JSON would change."""
    if not isinstance(batches, Cursor):
        return None
    state = batches.state_dict()
    try:
        return state if json.loads(json.dumps(state, allow_nan=False)) == state else None
    except (TypeError, ValueError):
        return None


def rewind(stream: Cursor, folder: Path, start: Mapping[str, Any], is_finished: bool) -> None:
    """Take the stream to where the recording began. It refuses the state of any other stream."""
    own, is_unused = stream.state_dict(), not stream.stats.batches
    if is_unused and (step := own["step"]) != start.get("step"):
        began = rules.brief(start.get("step"))
        raise another_run(folder, f"it starts at step {began}, this stream at step {step}")
    try:
        stream.load_state_dict(start)
    except InvalidInput as error:
        reason = str(error).removeprefix("cannot resume: ").replace("the state", "the recording")
        raise another_run(folder, reason.partition(". ")[0]) from None
    if is_finished and is_unused:  # With the recording's generators, any seed would look the same.
        stream.load_state_dict(own)


def keeps_workers(state: Mapping[str, Any]) -> bool:
    """Persistent workers carry random states from epoch to epoch, which no state holds."""
    return bool((state["random_states"] or {}).get("has_workers"))


def describe(batches: object, first: Batch, has_keep: bool) -> dict[str, Any]:
    """What decides the batches, and is not in a stream's state."""
    noising, _ = take_apart(first)
    layout, model = noising.layout, noising.denoising.model
    state = batches.state_dict() if isinstance(batches, Cursor) else {}
    share = batches._share if isinstance(batches, Cursor) else None
    return {
        "kind": state.get("kind", "iterable"),
        "source_fingerprint": model.full_fingerprint if model else None,
        "family": model.family if model else None,
        "precision": model.precision if model else None,
        "look_ahead": model.samples_ahead(layout.shape) if model else None,
        "outputs": sorted(layout.outputs),
        "dtype": layout.result.name,
        "rank": share.rank if share else None,
        "world_size": share.world_size if share else None,
        "loader_length": state.get("length"),
        "keep": has_keep,
    }


def check_same(folder: Path, recorded: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """Only what both have is compared, so a later release may describe more."""
    differences = [
        f"the recording has {name}={rules.brief(recorded[name])}, this stream has {name}={value!r}"
        for name, value in run.items()
        if recorded.get(name, value) != value
    ]
    if differences:
        raise another_run(folder, "; ".join(differences))


def over_epochs(stream: LoaderStream, before_each: Callable[[], None]) -> Iterator[Batch]:
    """Loop again and again. The first loop after a resume may be empty, but two in a row end it."""
    empty_loops = 0
    while empty_loops < 2:
        empty_loops += 1
        loop = iter(stream)
        for _, part in random_states.parts_of(stream._loader) if stream.epoch else ():
            if hasattr(part, "set_epoch"):  # A trainer would call it, and here none can.
                part.set_epoch(stream.epoch)
        before_each()
        for batch in loop:
            empty_loops = 0
            yield batch
