"""Records in CSV and TSV files, as programs write them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from retro.corpus.input_file import STANDARD_INPUT, InputFile
from retro.corpus.read_log import ReadLog
from retro.corpus.records import (
    NoRecordsError,
    Record,
    Records,
    TooLargeError,
    UndecodableError,
    bounded_lines,
    find_key,
    is_too_large,
    is_unicode,
)
from retro.errors import RetroError, require

TABLES = (".csv", ".tsv")
_SAMPLE_ROWS = 50
_NO_DELIMITER = "\x1f"
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\w"\n])"?\W*?\n', flags=re.IGNORECASE)


class _Layout(NamedTuple):
    """A table's delimiter and header."""

    delimiter: str
    header: list[str]
    header_line: int  # where it ends
    has_title: bool
    has_spare_cells: bool  # every row ends with a delimiter that the header lacks

    @property
    def columns(self) -> list[str]:
        return _filled(self.header)


def table_records(file: InputFile, names: Sequence[str], read_log: ReadLog) -> Records:
    """Yield the rows below the header, which is the row that has one of `names`."""
    csv.field_size_limit(2**31 - 1)  # our own limit is on the row
    layout = _layout(file, names)
    for name in names:
        require(
            sum(find_key([column], name) is not None for column in layout.columns) < 2,
            f"{file}:{layout.header_line} has two columns named {name!r}; rename one",
        )
    if layout.has_title:
        read_log.note("Passed over the rows above the header in # of the tables", file.name)
    header = [cell.strip() for cell in layout.header]
    needed = header.index(find_key(header, *names) or "") + 1
    may_be_longer = layout.has_spare_cells or not any(header[needed:])

    def has_valid_length(row: list[str]) -> bool:
        if len(row) > len(header):
            return may_be_longer and not _filled(row[len(header) :])
        return len(row) >= needed

    path = str(file)
    with file.open_text(errors="surrogateescape") as stream:
        for line, row in _rows(bounded_lines(stream), layout, path):
            location = f"{path}:{line}"
            if isinstance(row, RetroError):
                yield row
            elif not _filled(row) or (row == layout.header and len(layout.columns) > 1):
                continue  # joined files repeat their header
            elif not all(map(is_unicode, row)):
                yield UndecodableError(location, file.encoding)
            elif not has_valid_length(row):
                yield RetroError(
                    f"{location} has {len(row)} cells where the header has {len(header)}; put "
                    f"quotes around a cell that holds {layout.delimiter!r} or a line break"
                )
            else:
                cells = itertools.zip_longest(header, row, fillvalue="")
                yield Record(
                    location, line, {name: cell for name, cell in cells if name}, is_row=True
                )


def _layout(file: InputFile, names: Sequence[str]) -> _Layout:
    """Find the delimiter and the header from the first rows. The earliest, widest header wins."""
    sample = file.sample()
    delimiters = "\t,;|" if file.suffix == ".tsv" else ",;\t|"
    if declared := _DECLARED_DELIMITER.match(sample):
        delimiters, sample = declared[1], "\n" + sample[declared.end() :]
    layouts = [x for delimiter in delimiters for x in _possible_layouts(sample, delimiter, file)]
    if fitting := [x for x in layouts if find_key(x.header, *names) is not None]:
        return min(fitting, key=lambda x: (x.header_line, -len(x.columns), -len(x.header)))
    if not is_unicode(sample):
        raise UndecodableError(str(file), file.encoding)
    columns = max((x.columns for x in layouts), key=len, default=[])
    is_table = file.suffix in TABLES or file.path == STANDARD_INPUT
    raise NoRecordsError(str(file), names[0], columns, is_table and bool(columns))


def _possible_layouts(sample: str, delimiter: str, file: InputFile) -> Iterator[_Layout]:
    """Yield a layout for each row that may be the header.

    That is a row that is wider than all above it, or that follows what looks like a title.
    """
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter)
    rows = [(reader.line_num, row) for row in itertools.islice(reader, _SAMPLE_ROWS)]
    widest, has_title, is_set_apart = 0, False, False
    for index, (line, row) in enumerate(rows):
        width = len(_filled(row))
        if width == 0:
            is_set_apart = True
            continue
        if width > widest or (widest <= 2 and is_set_apart) or (widest == 1 and file.is_named):
            below = [cells for _, cells in rows[index + 1 :] if _filled(cells)]
            # The sample may end inside the last row.
            has_spare_cells = all(len(cells) > len(row) for cells in below[:-1] or below)
            # A single column does not show its delimiter, so its commas and semicolons are text.
            is_wider = has_spare_cells and len(below) > 1 and len(set(map(len, below))) == 1
            if len(row) == 1 and delimiter != "\t" and not is_wider:
                yield _Layout(_NO_DELIMITER, row, line, has_title, has_spare_cells)
            else:
                yield _Layout(delimiter, row, line, has_title, has_spare_cells)
        widest, has_title, is_set_apart = max(widest, width), True, False


def _rows(
    lines: Iterator[str], layout: _Layout, path: str
) -> Iterator[tuple[int, list[str] | RetroError]]:
    """Yield each row below the header, or its error, with the line that it starts on."""
    again: deque[str] = deque()  # lines to parse again, after a bad row that took them
    taken: list[str] = []  # the lines of the current row

    def feed() -> Iterator[str]:
        size = 0
        while True:
            line = again.popleft() if again else next(lines, None)
            if line is None:
                return
            if not taken:
                size = 0
            size += len(line)
            taken.append(line)
            if is_too_large(size):
                raise TooLargeError(f"{path}:{number}")
            yield line

    # Spaces after a delimiter belong to the cell, unless the header has them too.
    is_spaced = len(layout.header) > 1 and all(x.startswith(" ") for x in layout.header[1:])
    options: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": is_spaced}
    number = 1 + len(list(itertools.islice(lines, layout.header_line)))
    while True:
        try:
            for row in csv.reader(feed(), strict=True, **options):
                if _swallows_rows(taken, layout):
                    yield number, _ambiguous_quote(f"{path}:{number}", number + len(taken) - 1)
                    break
                yield number, row
                number += len(taken)
                taken.clear()
            else:
                return
        except TooLargeError as error:
            yield number, error
        except csv.Error:
            yield number, _misquoted(taken[0], layout, f"{path}:{number}")
        again.extendleft(reversed(taken[1:]))  # an open quote must not swallow the rows below
        taken.clear()
        number += 1


def _swallows_rows(lines: list[str], layout: _Layout) -> bool:
    """Return whether the lines of one quoted row would each be a whole row without quoting."""
    if len(lines) < 2 or layout.delimiter != "\t" or len(layout.header) < 2:
        return False
    widths = {len(layout.header)}
    if layout.has_spare_cells:
        widths.add(len(layout.header) + 1)
    rows = [line.split("\t") for line in lines if line.strip()]
    if len(rows) < 2 or not {len(rows[0]), len(rows[-1])} <= widths:
        return False
    if not all(2 <= len(row) <= max(widths) for row in rows):  # last cells may be left off
        return False
    # Indented text has tabs too, but it does not fill the first column, or number it.
    first = layout.header.index(next(name for name in layout.header if name.strip()))
    first_key, *later_keys = ("".join(row[first : first + 1]).strip() for row in rows)
    return all(later_keys) and (
        not first_key.isdigit() or any(key[0].isdigit() for key in later_keys)
    )


def _ambiguous_quote(location: str, last_line: int) -> RetroError:
    return RetroError(
        f"{location} opens a quote that closes on line {last_line}, over what look like whole "
        "rows; remove the quote, or save the table as CSV or JSON Lines"
    )


def _misquoted(line: str, layout: _Layout, location: str) -> list[str] | RetroError:
    """Return the cells of a line that the CSV parser refused, or else an error.

    Many TSV files have no quoting, so there a cell may begin with a quotation.
    """
    cells = line.removesuffix("\n").split("\t")
    if layout.delimiter == "\t" and all(cell.count('"') % 2 == 0 for cell in cells):
        return cells
    return RetroError(
        f"{location} has a quote that is not closed at the end of its cell; close it, and double "
        "the quotes inside the cell"
    )


def _filled(row: list[str]) -> list[str]:
    return [text for cell in row if (text := cell.strip())]
