"""Reads caption files: plain text, and the rows of a metadata.jsonl or metadata.csv."""

import csv
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ddpm_prep._core import rules
from ddpm_prep.errors import InvalidInput

KEY = "file_name"  # the column that names a row's picture


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    cells: dict[str, object]

    def __str__(self) -> str:
        return f"line {self.line} of {self.file}"


def column_name(heading: str) -> str:
    return heading.strip().lower()


def read_text(file: Path) -> str:
    """UTF-8, less its byte order mark, with \\n for every kind of line end."""
    if not os.path.isfile(file):
        raise InvalidInput(f"{file} is not a file")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise InvalidInput(f"{file} has NUL bytes, as UTF-16 does; save it as UTF-8 without them")
    return text


def read_rows(file: Path) -> Iterator[Row]:
    lines = io.StringIO(read_text(file)).readlines()  # splitlines() would also cut at U+2028
    return _csv_rows(file, lines) if file.suffix.lower() == ".csv" else _json_rows(file, lines)


def _json_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError):
            cells = None
        if not isinstance(cells, dict):
            raise InvalidInput(f"line {number} of {file} is not one JSON object")
        yield Row(file, number, {column_name(name): value for name, value in cells.items()})


def _csv_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    above, delimiter = _header(file, lines)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        names = [column_name(heading) for heading in next(reader)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are named {twice[0]}")
        number = above + reader.line_num + 1
        for cells in reader:
            typed = "".join(lines[number - 1 : above + reader.line_num])
            _check_cell_count(names, cells, delimiter)
            if f"{delimiter} " not in lines[above]:
                _check_spaces(names, cells, delimiter, typed)
            if "".join(cells).strip():
                yield Row(file, number, dict(zip(names, cells, strict=False)))
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"cannot read line {number} of {file}: {error}") from None


def _check_cell_count(names: list[str], cells: list[str], delimiter: str) -> None:
    """Spare empty cells are harmless, unless a caption that was cut in two can explain them."""
    filled = [place for place, cell in enumerate(cells) if cell.strip()]
    last_named = max(place for place, name in enumerate(names) if name)
    if max(filled, default=0) > last_named or (len(cells) > len(names) and len(filled) > 2):
        raise csv.Error(f"too many cells; put a caption with {delimiter!r} in quotes")


def _check_spaces(names: list[str], cells: list[str], delimiter: str, typed: str) -> None:
    """A row that leaves out its last cells has room for half a caption. The space betrays that."""
    if delimiter not in ",;":
        return
    for name, (cell, following) in zip(names, pairwise(cells), strict=False):
        if name != KEY and cell and following and f"{cell}{delimiter} {following}" in typed:
            raise csv.Error(
                f"{rules.brief(following)} may be the rest of {rules.brief(cell)}; put a caption "
                f"with {delimiter!r} in quotes, or else take out the space between the cells"
            )


def _header(file: Path, lines: list[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its delimiter. Spreadsheets vary both."""
    for above, line in enumerate(lines):
        for delimiter in ",;\t|":
            if KEY in (column_name(heading).strip('"') for heading in line.split(delimiter)):
                return above, delimiter
    raise InvalidInput(f"{file} has no {KEY} column")
