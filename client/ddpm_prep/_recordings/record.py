"""`ddpm_prep.record`: writes batches to a folder, or goes on with the recording that is there."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ddpm_prep._batches.batch import Batch, take_apart
from ddpm_prep._core import arrays, rules
from ddpm_prep._recordings import derived, files, runs, writing
from ddpm_prep._recordings.bookmark import Bookmark, generators_set_to, save_generators
from ddpm_prep._recordings.reading import Manifest, PartReader, find_parts
from ddpm_prep._recordings.steps import RecordedStep
from ddpm_prep._streams.cursor import Cursor
from ddpm_prep._streams.loader import LoaderStream
from ddpm_prep._streams.stream import BatchStream
from ddpm_prep._wire.channel import PathLike
from ddpm_prep.errors import Error, InvalidInput, printable

Keep = Callable[[Batch], Mapping[str, Any]]

# A loader skips ahead only after this much has been compared, so that each picture has been seen.
# One epoch would not do: it may have begun in the middle, or have dropped its last batch.
_COMPARED_EPOCHS, _COMPARED_STEPS = 2, 32
_LIBRARIES = {arrays.Kind: "numpy", arrays.TorchKind: "torch", arrays.JaxKind: "jax"}


def record(
    batches: Iterable[Batch],
    folder: PathLike,
    *,
    steps: int | None = None,
    keep: Keep | None = None,
) -> None:
    """Write `batches` to `folder`, for `replay`. It shows its progress on stderr.

    If the folder holds a recording of the same stream, this goes on from where that stopped. One
    of any other stream is refused.

    Args:
        batches: Either kind of stream, or any iterable of `Batch`.
        steps: How many batches to record. The default is all of one loop. With it, a stream from
            `prepare_each` goes on over as many epochs as that takes.
        keep: Gives a dict of tensors, arrays, numbers and strings for each batch, which comes back
            as `batch.item`.
    """
    path = check_folder(folder)
    if isinstance(batches, Batch) or not isinstance(batches, Iterable):
        raise InvalidInput(f"batches is a {type(batches).__name__}; it must be a stream or a list")
    if not (keep is None or callable(keep)):
        raise InvalidInput(f"keep is a {type(keep).__name__}; it must be a function of a batch")
    if steps is not None:
        steps = rules.integer("steps", steps, 1)
    elif isinstance(batches, BatchStream) and _length(batches) is None:
        raise InvalidInput("the stream is endless; say how much of it to record, with steps=")
    with writing.locked(path), ExitStack() as at_exit:
        _Recorder(batches, path, steps, keep, at_exit).run()


class _Recorder:
    """One call of `record`. Nothing in the folder changes until the run is known to be the same.

    An image set's state says all there is to say about its batches. What a loader, an iterable or
    `keep` gives is known only by looking, so those batches are compared with the recorded ones.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        folder: Path,
        steps: int | None,
        keep: Keep | None,
        at_exit: ExitStack,
    ) -> None:
        self._batches, self._folder, self._steps, self._keep = batches, folder, steps, keep
        self._at_exit = at_exit
        self._is_known_by_state = isinstance(batches, BatchStream) and keep is None
        self._old = old = Manifest.read(folder) if (folder / files.MANIFEST).exists() else None
        bookmark = Bookmark.read(folder) if old and old.steps is None else None
        if bookmark:
            at_exit.enter_context(generators_set_to(bookmark.first_generators))
        self._bookmark = bookmark or Bookmark(save_generators())
        if old and old.state and isinstance(batches, Cursor):
            runs.rewind(batches, folder, old.state, is_finished=old.steps is not None)
        self._start = runs.state_of(batches)
        self._total = steps or _length(batches)
        parts, self._useless = find_parts(folder)
        self._reader, self._writer = PartReader(folder, parts), writing.PartWriter(folder, parts)
        self._coming = self._loop()

    def run(self) -> None:
        batch = self._next_batch(0)
        if batch is None:
            raise InvalidInput("there is no batch to record")
        step = self._step_of(batch)
        manifest = self._manifest_for(batch, step)
        recorded = min(self._writer.steps_on_disk, self._steps or sys.maxsize)
        done = self._pass_recorded(step, recorded) if recorded else 0
        if done:
            batch = self._next_batch(done)
        if batch is not None:
            done = self._write(manifest, self._step_of(batch) if done else step, done)
        if self._steps and done < self._steps:
            raise InvalidInput(
                f"steps is {self._steps}, but the batches ended after {done}; those are kept, and "
                f"steps={done} finishes the recording"
            )
        parts = [part for part in self._writer.parts if part.first < done]
        finished = replace(manifest, steps=done, parts=parts)
        if batch is not None or finished != self._old:
            files.write(self._folder, files.MANIFEST, finished.encode(), sync=True)
        else:
            print(printable(f"{self._folder} already holds these {done} steps"), file=sys.stderr)
        (self._folder / files.BOOKMARK).unlink(missing_ok=True)

    def _loop(self) -> Iterator[Batch]:
        """The loop begins with the first `next`, so a state may be loaded before that."""
        if self._steps and isinstance(self._batches, LoaderStream):
            yield from runs.over_epochs(self._batches, self._note_start_of_epoch)
        else:
            for batch in self._batches:  # noqa: UP028 (`yield from` would close the stream)
                yield batch

    def _next_batch(self, index: int) -> Batch | None:
        if index == self._steps:
            return None
        for batch in self._coming:
            if not isinstance(batch, Batch):
                raise InvalidInput(
                    f"batch {index} is a {type(batch).__name__}; record takes a ddpm_prep.Batch, "
                    "so wrap a loader in client.prepare_each"
                )
            return batch
        return None

    def _step_of(self, batch: Batch) -> RecordedStep:
        step = RecordedStep.of(batch)
        step.check()
        return step.with_item(self._keep(batch)) if self._keep else step

    def _manifest_for(self, batch: Batch, step: RecordedStep) -> Manifest:
        """That of the unfinished recording, given its first batch."""
        run = runs.describe(self._batches, batch, self._keep is not None)
        library = _LIBRARIES[type(take_apart(batch)[0].kind)]
        if self._old:
            runs.check_same(self._folder, self._old.run, run)
            return replace(self._old, library=library, steps=None, parts=[])
        if isinstance(self._batches, BatchStream):
            content = json.dumps([self._start, run["rank"], run["world_size"]]).encode()
        else:
            content = files.encode_tensors(step.tensors)
        return Manifest(files.checksum(content)[:32], library, run, self._start)

    def _pass_recorded(self, first: RecordedStep, recorded: int) -> int:
        """Move past the steps that the folder has. Returns how many of them the stream has."""
        stream, start = self._batches, self._start
        if isinstance(stream, BatchStream) and start and self._is_known_by_state:
            left = _length(stream)
            done = recorded if left is None else min(recorded, 1 + left)
            stream.load_state_dict(start | {"step": start["step"] + done})
            return done

        _, saved_at, state, generators = self._bookmark
        self._compare(0, first)
        done = 1
        with _bar("Comparing", done, recorded) as bar:
            while done < recorded:
                if state and generators and done < saved_at <= recorded and self._may_skip(done):
                    return self._skip_to(saved_at, state, generators, recorded)
                if (batch := self._next_batch(done)) is None:
                    break
                self._compare(done, self._step_of(batch))
                done += 1
                bar.update()
        return done

    def _may_skip(self, compared: int) -> bool:
        stream, start = self._batches, self._start
        if not (self._steps and start and isinstance(stream, LoaderStream)):
            return False
        return compared >= _COMPARED_STEPS and stream.epoch >= start["epoch"] + _COMPARED_EPOCHS

    def _skip_to(
        self, done: int, state: dict[str, Any], generators: dict[str, Any], recorded: int
    ) -> int:
        """Jump to the start of an epoch, and go through what the folder has of it."""
        assert isinstance(self._batches, LoaderStream)
        self._batches.load_state_dict(state)
        self._at_exit.enter_context(generators_set_to(generators))
        self._coming = self._loop()
        while done < recorded and self._next_batch(done) is not None:
            done += 1
        return done

    def _compare(self, index: int, step: RecordedStep) -> None:
        if name := step.difference(self._reader.read(index)):
            raise runs.another_run(
                self._folder,
                f"batch {index} differs in {name}. The data may have changed, the loader may draw "
                "at random without a seed, or the model may run on other hardware",
            )

    def _write(self, manifest: Manifest, step: RecordedStep, done: int) -> int:
        """Write this step and all the others. Returns how many the recording then has."""
        for path in self._useless:
            path.unlink(missing_ok=True)
        self._announce(step, done)
        files.write(self._folder, files.MANIFEST, manifest.encode(), sync=True)
        self._save_bookmark()
        with _bar("Recording", done, self._total) as bar:
            try:
                while True:
                    if self._writer.add(step):
                        self._save_bookmark()
                    done += 1
                    bar.update()
                    if (batch := self._next_batch(done)) is None:
                        break
                    step = self._step_of(batch)
            except BaseException:
                with suppress(Error):  # The first error is the one to tell.
                    self._writer.flush()
                    self._save_bookmark()
                raise
        self._writer.flush()
        self._save_bookmark()
        return done

    def _note_start_of_epoch(self) -> None:
        """Only here has nothing been read ahead, so going on from here gives the same crops."""
        state = runs.state_of(self._batches)
        if not (state and self._start) or runs.keeps_workers(state):
            return
        if (steps := state["step"] - self._start["step"]) > self._bookmark.steps:
            self._bookmark = self._bookmark._replace(
                steps=steps, state=state, generators=save_generators()
            )

    def _save_bookmark(self) -> None:
        if not self._is_known_by_state:
            self._bookmark.write(self._folder)

    def _announce(self, step: RecordedStep, done: int) -> None:
        """Say how large the rest will be, going by its first step, and stop if it cannot fit."""
        left_out = derived.find(step)
        sizes = {name: array.nbytes for name, array in step.tensors.items() if name not in left_out}
        repeating = sum(size for name, size in sizes.items() if writing.may_repeat(step, name))
        own, steps = sum(sizes.values()) - repeating, self._total and self._total - done
        size = f"{_size(own * steps)} for {steps} steps" if steps else f"{_size(own)} a step"
        if repeating >= own / 100:
            size += (
                f", and each distinct picture and prompt once ({_size(repeating)} a step if new)"
            )
        free = shutil.disk_usage(self._folder).free
        if own * (steps or 1) + repeating > free:
            raise Error(f"the recording needs {size}, but {self._folder} has {_size(free)} free")
        going_on = f" from step {done}" if done else ""
        print(printable(f"Recording to {self._folder}{going_on}: about {size}"), file=sys.stderr)


def check_folder(given: PathLike) -> Path:
    """Refuse a folder that is in use for something else."""
    folder = files.folder_path(given)
    names = set(os.listdir(folder)) if os.access(folder, os.R_OK) and folder.is_dir() else set()
    if files.MANIFEST not in names:
        if "parts" in names:
            raise files.damaged(folder / files.MANIFEST, "is missing; delete the folder")
        ignored = files.LOCK, files.TEMPORARY, "lost+found"
        if others := [name for name in names if name[0] != "." and name not in ignored]:
            raise InvalidInput(
                f"{folder} holds {rules.brief(min(others))} and no recording; "
                "a recording needs a folder of its own"
            )
    return folder


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # The second is an unsized DataLoader's.
        return None


def _bar(title: str, done: int, total: int | None) -> tqdm[Any]:
    is_over = done == total
    return tqdm(desc=title, initial=done, total=total, unit="step", mininterval=1, disable=is_over)


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
