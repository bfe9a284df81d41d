"""Parquet that survives a kill.

An open Parquet file is unreadable until it is closed, and merging small files breaks live readers. So
the current part stays in memory and is replaced on disk, whole, at each write. No part is ever deleted,
and temporary files stay outside the table's folder.
"""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from runner.errors import RunnerError
from runner.trace import files, schema

PART_ROWS = 50_000
EMPTY = "empty.parquet"  # lets pandas open a table that has no rows yet
NAME = re.compile(r"rank(\d+)-(\d+)\.parquet")

_MEASURED = ["norm", "mean", "std", "min", "max", "zero_frac", "ratio", "hist_min", "hist_max", "value"]


class PartWriter:
    """Appends one rank's rows to a table, after the parts that it already has."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._rank = rank
        self._number = len(list(folder.glob(f"rank{rank:04d}-*.parquet")))
        self._tables: list[pa.Table] = []

    def append(self, table: pa.Table) -> None:
        """`table` holds whole steps, so every file on disk does too."""
        if not table.num_rows:
            return
        self._tables.append(table)
        part = pa.concat_tables(self._tables)
        _write(part, self._folder / f"rank{self._rank:04d}-{self._number:06d}.parquet")
        if part.num_rows >= PART_ROWS:
            self._tables = []
            self._number += 1


def create_tables(run: Path) -> None:
    for name, columns in schema.TABLES.items():
        # Built aside and moved in: pandas finds no columns in a folder without a part.
        if not (run / name / EMPTY).exists():
            with files.replacing(run / name) as folder:
                folder.mkdir()
                _write(pa.Table.from_batches([], columns), folder / EMPTY)


def listed(folder: Path) -> list[Path]:
    """The parts of a table. Like pandas, this passes over names that start with a dot or an underscore."""
    return sorted(folder.glob("[!._]*")) if folder.is_dir() else []


def cut_back(run: Path, step: int) -> None:
    """Drop all that was stored from `step` on, so that a resumed run can write it again."""
    for name in schema.TABLES:
        for path in reversed(listed(files.inside(run, name))):
            try:
                with pq.ParquetFile(files.inside(run, path.relative_to(run))) as file:
                    steps = file.read(["step"])["step"].to_numpy()
                    if (steps >= step).any():
                        _write(file.read().filter(pa.array(steps < step)).cast(schema.TABLES[name]), path)
            except (OSError, pa.ArrowException) as error:
                raise RunnerError(f"{path} is damaged ({error}). Restore it before resuming.") from None
    for path in files.inside(run, schema.TENSORS_FOLDER).glob("step*.safetensors"):  # after their rows
        if int(path.name.split("-")[0].removeprefix("step")) >= step:
            path.unlink()


def _write(table: pa.Table, path: Path) -> None:
    encodings = {name: "BYTE_STREAM_SPLIT" for name in _MEASURED if name in table.column_names}
    encodings |= {name: "DELTA_BINARY_PACKED" for name in ("step", "seq") if name in table.column_names}
    with files.replacing(path, scratch=path.parent.parent) as temporary:
        pq.write_table(
            table,
            temporary,
            compression="zstd",
            use_dictionary=[name for name in table.column_names if name not in encodings],
            column_encoding=encodings,
            write_page_checksum=True,
        )
