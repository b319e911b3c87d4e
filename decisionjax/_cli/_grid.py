"""A CSV file as a grid of cells, each with its text and the number that it spells."""

import contextlib
import csv
import itertools
import re
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np

_DIALECT = """header=false, quote='"', escape='"', comment='', null_padding=true, parallel=false"""
_END_MARK = -7e-297
_NUMBER_LIKE = re.compile(r"[\s+\-−]*[.,]?\d[\d.,\s'’]*(e[+\-−]?\d+)?\s*%?\s*", re.IGNORECASE)


def _separator(lines: list[str]) -> str:
    """Whichever of tab, semicolon and comma makes the most rows of numbers of one width."""

    def fit(separator: str) -> int:
        rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
        filled = [[cell for cell in row[1:] if cell.strip()] for row in rows]
        widths = [
            len(row)
            for row, cells in zip(rows, filled)
            if cells and _NUMBER_LIKE.fullmatch(cells[-1]) and not row[0].endswith((",", ";"))
        ]
        usual = statistics.mode(widths) if widths else 0
        return len(widths) + sum(len(row) == usual for row in rows)

    fits = {separator: fit(separator) for separator in "\t;," if any(separator in x for x in lines)}
    # In a tie the commas are decimal.
    return max(fits, key=fits.__getitem__) if any(fits.values()) else ","


def _trimmed(cell: str) -> str:
    return f"nullif(trim({cell}, ' \t\n\u00a0\u202f\u200b\ufeff'), '')"


def _number(mark: str, other: str) -> str:
    """SQL for the number in `cell` if its decimal mark is `mark`, or NaN."""
    group = f"[{other} ''’\u00a0\u202f]"
    grouped = rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?(e-2)?"
    digits = f"""CASE
        WHEN regexp_full_match(cell, '{grouped}') THEN regexp_replace(cell, '{group}', '', 'g')
        WHEN NOT contains(cell, '{other}') THEN cell END"""
    return f"coalesce(TRY_CAST(replace({digits}, '{mark}', '.') AS DOUBLE), 'nan')"


class Grid:
    """The cells of a file. The arrays are `[row, column]`; text is fetched on request.

    Attributes:
        filled: Whether a cell holds anything.
        with_point, with_comma: Its number under each decimal mark, or NaN.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, copy: Path) -> None:
        with copy.open(encoding="utf-8") as file:
            lines = list(itertools.islice(file, 2000))
        self.separator = _separator(lines)
        # DuckDB drops all that follows an unclosed quote without a word, so the end is marked.
        with copy.open("a", encoding="utf-8") as file:
            file.write(f"\n{_END_MARK}\n")

        # Left to detect the width too, DuckDB drops the rows above a longer one without a word.
        width = 2 + max(line.count(self.separator) for line in lines)
        names = [f"c{j}" for j in range(width)]
        columns = ", ".join(f"{name}: 'VARCHAR'" for name in names)
        self._database, self._path = database, str(copy)
        self._source = (
            f"read_csv(?, auto_detect=false, delim='{self.separator}', columns={{{columns}}}, "
            f"{_DIALECT})"
        )
        cells = f"SELECT unnest([{', '.join(names)}]) AS raw FROM {self._source}"
        spelled = f"replace(replace(replace({_trimmed('raw')}, '−', '-'), ' %', '%'), '%', 'e-2')"
        found = database.execute(
            f"""SELECT cell IS NOT NULL AS filled, {_number(".", ",")} AS point,
                {_number(",", ".")} AS comma FROM (SELECT {spelled} AS cell FROM ({cells}))""",
            [self._path],
        ).fetchnumpy()
        if found["point"][-width:][:1].tolist() != [_END_MARK]:
            raise csv.Error
        self.filled, self.with_point, self.with_comma = (
            np.asarray(found[name]).reshape(-1, width)[:-1] for name in ("filled", "point", "comma")
        )

    def row(self, index: int) -> list[str]:
        line = f"SELECT * FROM {self._source} LIMIT 1 OFFSET {index}"
        query = f"SELECT {_text('raw')} FROM (SELECT unnest([*COLUMNS(*)]) AS raw FROM ({line}))"
        return [cell for (cell,) in self._database.execute(query, [self._path]).fetchall()]

    def column(self, index: int) -> np.ndarray:
        query = f"SELECT {_text(f'c{index}')} AS cell FROM {self._source}"
        return np.asarray(self._database.execute(query, [self._path]).fetchnumpy()["cell"])[:-1]


def _text(cell: str) -> str:
    return f"coalesce(nfc_normalize({_trimmed(cell)}), '')"


@contextlib.contextmanager
def connect() -> Iterator[duckdb.DuckDBPyConnection]:
    """A quiet database that Ctrl-C stops."""
    with duckdb.connect() as database:
        try:
            database.execute("SET enable_progress_bar = false")
            yield database
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # What DuckDB makes of a KeyboardInterrupt.
                raise KeyboardInterrupt from None
            raise
        finally:
            database.interrupt()  # Or closing would wait for the query's threads to finish.


@contextlib.contextmanager
def open_grid(path: Path) -> Iterator[Grid]:
    # DuckDB gets a copy, since it takes a name for a pattern or URL and reads a file many times.
    with tempfile.TemporaryDirectory() as folder, connect() as database:
        copy = Path(folder, "table.csv")
        try:
            with path.open(encoding="utf-8-sig") as source, copy.open("w", encoding="utf-8") as out:
                shutil.copyfileobj(source, out)
            if not copy.stat().st_size:
                raise ValueError(f"{path} is empty")
            yield Grid(database, copy)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
        except (duckdb.Error, csv.Error) as error:
            line = re.search(r"on Line: (\d+)", str(error))
            raise ValueError(
                f"{path}{f', line {line[1]}' if line else ''}: the cells cannot be told apart; "
                "look for an unclosed quote, or a row with more cells than the header"
            ) from None
