"""Turns a file of plain text, JSON, CSV or Parquet into records, each with its place in the file."""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stages.errors import InputError, UnsupportedError, install_extra
from stages.lib.corpus.forms import CONTENT_FIELDS, field_name, is_bare_turn, is_turn
from stages.unicode import decode_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
OTHER_SUFFIXES = (".xlsx", ".xls", ".ods", ".arrow", ".pdf", ".docx", ".rtf", ".gz", ".zst", ".zip")
DELIMITERS = ",;\t|"
HEADER_ROWS = 10
"""A table's header is looked for in so many rows, since a title may stand above it."""
_HEADER_LINES = 1000
MAX_LINE = 1 << 24
"""The most characters in one line of a file that is streamed."""
_PARQUET_ROWS = 1024
_NO_DELIMITER = "\0"
"""In a table of one column, a comma is part of the text."""
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

Records = Iterator[tuple[str | None, Any]]


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error


def records_in(data: bytes, path: Path, field: str | None) -> Records:
    """Yield the records in a file's bytes. If each of them is one message, they are one record together."""
    records = list(_records(data, path, field))
    if not field and records and all(is_bare_turn(record) for _, record in records):
        yield records[0][0], [record for _, record in records]
    else:
        yield from records


def streamed_records(path: Path, field: str | None) -> Records:
    """Yield a file's records without holding it in memory. Each line of plain text is a record here.

    Only a .json file, which may be one list, is read whole.
    """
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if suffix in (*OTHER_SUFFIXES, ".json"):
                yield from _records(file.read() if suffix == ".json" else b"", path, field)
            elif suffix == ".parquet":
                yield from _parquet_rows(file, path)
            elif suffix in TABLE_SUFFIXES:
                yield from _table_rows(_lines(file, path), path, field)
            else:
                is_json = suffix in JSON_SUFFIXES
                for number, line in enumerate(_lines(file, path), 1):
                    if is_json := is_json or (number == 1 and bool(_STARTS_AS_JSON.match(line))):
                        yield from _json_values(line, path, field, number)
                    else:
                        yield f"line {number}", line.removesuffix("\n")
    except OSError as error:
        raise _unreadable(path, error) from error


def _lines(file: io.BufferedReader, path: Path) -> Iterator[str]:
    encoding = json.detect_encoding(file.peek(4)[:4])
    # Bytes that are not UTF-8 become surrogates, and so are found in their own line.
    text, number = io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1
    try:
        while line := text.readline(MAX_LINE + 1):
            line.encode()
            if len(line) > MAX_LINE:
                raise InputError(f"{path}, line {number}: it has over {MAX_LINE:,} characters. Split it.")
            yield line
            number += 1
    except UnicodeError as error:
        raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from error


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Give the path of a file.")


def _records(data: bytes, path: Path, field: str | None) -> Records:
    suffix = path.suffix.lower()
    if suffix in OTHER_SUFFIXES:
        raise UnsupportedError(f"{path} is a {suffix} file. Save it as text, JSON Lines, CSV or Parquet.")
    if suffix == ".parquet":
        return _parquet_rows(io.BytesIO(data), path)
    text = decode_lines(data, path)
    if suffix in TABLE_SUFFIXES:
        return _table_rows(io.StringIO(text), path, field)
    if suffix in JSON_SUFFIXES or _STARTS_AS_JSON.match(text):
        return _json_values(text, path, field)
    if field:
        raise InputError(f"{path} is plain text, so it has no field {field!r}. Name no field, or give JSON.")
    return iter([(None, text)])


def _json_values(text: str, path: Path, field: str | None, first: int = 1) -> Records:
    """The items of a list count as values of their own, unless they are the turns of a conversation."""
    decoder, line, end = json.JSONDecoder(), first, 0
    while start := re.compile(r"\S").search(text, end):
        line += text.count("\n", end, start.start())
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {_json_problem(error, line, first)}") from error
        if isinstance(value, list) and (field or not value or not is_turn(value[0])):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), end)


def _json_problem(error: Exception, line: int, first: int) -> str:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        own = first + error.lineno - 1
        place = f"column {error.colno}" if own == line else f"line {own}"
        cause = f"{error.msg.removesuffix(' at')} at {place}"
    return f"the record that starts here is not valid JSON ({cause}). Correct it, or remove it."


def _table_rows(lines: Iterator[str], path: Path, field: str | None) -> Records:
    csv.field_size_limit(sys.maxsize)
    start = list(itertools.islice(lines, _HEADER_LINES))
    delimiter, header_line, header = _header(start, field)
    names = [name for name in map(field_name, header) if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in _rows(itertools.chain(start, lines), delimiter, path):
        if line <= header_line or cells == header:
            continue
        if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cells, and the header has {len(header)}. "
                f"Put double quotes around a text that holds {delimiter!r} or a line end."
            )
        yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def _header(lines: list[str], field: str | None) -> tuple[str, int, list[str]]:
    """Return the delimiter, line and cells of the widest header that names a column which can be read.

    If none does, it is the widest of all, so that the error about its records can list their columns.
    """
    wanted = {field_name(field)} if field else CONTENT_FIELDS
    best, header = (False, 0), (_NO_DELIMITER, 0, list[str]())
    for delimiter in (_NO_DELIMITER, *DELIMITERS):
        widest = 0
        for line, cells in itertools.islice(_rows(lines, delimiter), HEADER_ROWS):
            width = sum(bool(cell.strip()) for cell in cells)
            rank = not wanted.isdisjoint(map(field_name, cells)), len(cells)
            if rank > best and (width > widest or widest == 1):  # A title is narrower than the header.
                best, header = rank, (delimiter, line, cells)
            widest = max(widest, width)
    return header


def _rows(lines: Iterable[str], delimiter: str, path: Path | None = None) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with its first line. With `path`, a stray quote is an error."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=bool(path))
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: the quotes of the row that starts here do not match ({error}). "
            'Write a quote inside a quoted text as "".'
        ) from error


def _parquet_rows(file: BinaryIO, path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path} needs pyarrow. {install_extra('parquet')}") from error
    try:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(
            _PARQUET_ROWS
        )
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Write or fetch it again.") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct of a column the fields of all the others, with null where it had none."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
