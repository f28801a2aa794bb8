"""Finds each picture's caption: in a text file beside it, or in an imagefolder's metadata."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from ddpm_prep._core import rules
from ddpm_prep._files import tables
from ddpm_prep.errors import InvalidInput

# In order of preference. Windows hides suffixes, so people type one that is there already.
_TEXT_ENDINGS = (".txt", ".caption", ".txt.txt")
_METADATA = ("metadata.jsonl", "metadata.csv")
_COLUMNS = ("text", "caption", "prompt")
# Files that may be meant as captions. An error names them.
_DOCUMENTS = {".txt", ".text", ".caption", ".captions", ".rtf", ".docx", ".json", ".tsv", ".xlsx"}


def load(files: list[Path], column: str | None) -> list[str]:
    finder, captions = _CaptionFinder(column), []
    for file in files:
        try:
            # Links stay unresolved: in the Hugging Face cache, pictures link to nameless blobs.
            caption = finder.caption(Path(os.path.abspath(file)))
        except InvalidInput as error:
            raise InvalidInput(f"no caption for {file}: {error}") from None
        captions.append(caption.replace("\N{NO-BREAK SPACE}", " ").strip())
    return captions


class _Metadata:
    """The rows of one metadata file, by the picture that each names."""

    def __init__(self, file: Path) -> None:
        self.by_path: dict[str, list[tables.Row]] = defaultdict(list)
        self.by_stem: dict[str, list[tables.Row]] = defaultdict(list)  # in any case and folder
        for row in tables.read_rows(file):
            name = _name_in(row)
            self.by_path[_composed(os.path.normpath(file.parent / name))].append(row)
            self.by_stem[_folded(name.stem)].append(row)


class _CaptionFinder:
    """Reads each folder and each metadata file once."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._listing, self._metadata = cache(_listing), cache(_Metadata)

    def caption(self, picture: Path) -> str:
        if not self._column and (text_file := self._text_file(picture)):
            return tables.read_text(text_file)
        rows = self._rows(picture)
        if not rows:
            raise InvalidInput(self._why_none(picture))
        if len({_caption(row, self._column) for row in rows}) > 1:
            lines = ", ".join(str(row.line) for row in rows)
            raise InvalidInput(f"lines {lines} of {rows[0].file} disagree; keep one")
        return _caption(rows[0], self._column)

    def _text_file(self, picture: Path) -> Path | None:
        for ending in _TEXT_ENDINGS:
            for stem in picture.name, picture.stem:  # a.jpg.txt tells a.jpg from a.png
                texts = self._in_any_case(picture.parent, stem + ending)
                exact = [text for text in texts if _composed(text.stem) == _composed(stem)]
                found = exact or [t for t in texts if not self._is_anothers(t, ending, picture)]
                if len(found) > 1:
                    raise InvalidInput(f"both {found[0].name} and {found[1].name} fit it; keep one")
                if found:
                    return found[0]
        return None

    def _is_anothers(self, text: Path, ending: str, picture: Path) -> bool:
        """A.txt serves a.jpg, unless there is an A.jpg. So too a.txt.txt, and an a.txt.jpg."""
        names = {text.stem, text.name[: -len(ending)]}
        return any(
            file != picture and file.suffix.lower() not in _DOCUMENTS
            for stem in (picture.stem, text.stem)
            for file in self._namesakes(picture.parent, stem)
            if file.stem in names or file.name in names
        )

    def _rows(self, picture: Path) -> list[tables.Row]:
        """The rows with the picture's exact path, or else those that can mean no other file."""
        for metadata in self._metadata_above(picture):
            if rows := metadata.by_path.get(_composed(str(picture))):
                return rows
        for metadata in self._metadata_above(picture):
            similar = metadata.by_stem.get(_folded(picture.stem), [])
            if rows := [row for row in similar if self._files_meant_by(row) == [picture]]:
                return rows
        return []

    def _files_meant_by(self, row: tables.Row) -> list[Path]:
        """For a full path from another machine, these are at the longest tail of it that exists."""
        name, folder = _name_in(row), row.file.parent
        if os.path.exists(folder / name):
            return [Path(os.path.normpath(folder / name))]
        starts = range(1, len(name.parts)) if PureWindowsPath(name).anchor else [0]
        for start in starts:
            files = [folder]
            for part in name.parts[start:]:
                files = [file for parent in files for file in self._in_any_case(parent, part)]
            if files:
                return files
        return []

    def _why_none(self, picture: Path) -> str:
        beside = "" if self._column else f"there is no {picture.stem}.txt beside it, and "
        why = f"{beside}no {' or '.join(_METADATA)} in its folder or above lists it"
        near_miss = next(self._near_misses(picture), None)
        return f"{why}; {near_miss} nearly fits" if near_miss else why

    def _near_misses(self, picture: Path) -> Iterator[str]:
        for metadata in self._metadata_above(picture):
            for row in metadata.by_stem.get(_folded(picture.stem), []):
                yield f"{rules.brief(row.cells[tables.KEY])} on {row}"
        similar = re.compile(rf"({re.escape(_folded(picture.stem))}|metadata)[\W_]")
        for namesakes in self._listing(picture.parent).values():
            for file in namesakes:
                if file.suffix.lower() in _DOCUMENTS and similar.match(_folded(file.name)):
                    yield file.name

    def _metadata_above(self, picture: Path) -> Iterator[_Metadata]:
        """Nearest first."""
        for folder in picture.parents:
            for name in _METADATA:
                yield from map(self._metadata, self._in_any_case(folder, name))

    def _in_any_case(self, folder: Path, name: str) -> list[Path]:
        namesakes = self._namesakes(folder, PurePosixPath(name).stem)
        return [file for file in namesakes if _folded(file.name) == _folded(name)]

    def _namesakes(self, folder: Path, stem: str) -> list[Path]:
        return self._listing(folder).get(_folded(stem), [])


def _name_in(row: tables.Row) -> PurePosixPath:
    name = row.cells.get(tables.KEY)
    if not isinstance(name, str):
        raise InvalidInput(f"{row} has no {tables.KEY}")
    return PurePosixPath(name.strip().replace("\\", "/"))


def _caption(row: tables.Row, column: str | None) -> str:
    wanted = (tables.column_name(column),) if column else _COLUMNS
    found = [name for name in wanted if name in row.cells]
    if len(found) != 1:
        raise InvalidInput(
            f"{row} has the columns {rules.brief(list(row.cells))}; it must have exactly one of "
            f"{list(wanted)}, or pass column= to choose"
        )
    caption = row.cells[found[0]]
    if not isinstance(caption, str):
        raise InvalidInput(f"{row} has {found[0]} {rules.brief(caption)}; it must be a string")
    return caption


def _listing(folder: Path) -> dict[str, list[Path]]:
    """A folder's files, by their stem in any case."""
    files = defaultdict(list)
    # On a shared machine, the folders above are often closed.
    with suppress(PermissionError, NotADirectoryError):
        for file in sorted(folder.iterdir()):
            files[_folded(file.stem)].append(file)
    return files


def _folded(name: str) -> str:
    return _composed(name).casefold()


def _composed(name: str) -> str:
    """macOS stores accents apart from their letters, and keyboards type them as one."""
    return unicodedata.normalize("NFC", name)
