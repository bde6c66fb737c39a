"""Chooses the reader for a file by its content, and for a directory by its files."""

import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Source
from offline_udrl.sources.parsing.array_layouts import get_natural_sort_key, read_content, read_segments
from offline_udrl.sources.parsing.raw_dataset import RawDataset
from offline_udrl.sources.readers import tables
from offline_udrl.sources.readers.csv import read_csv_blocks
from offline_udrl.sources.readers.legacy_torch import load_legacy_torch
from offline_udrl.sources.readers.minari import find_data_directory, read_minari
from offline_udrl.sources.readers.npz import list_npz_arrays
from offline_udrl.sources.readers.pickled import load_npy, load_pickle, load_torch

_FORMAT_BY_MAGIC = {
    b"\x80\x02\x8a\nl\xfc": "legacy torch",
    b"\x80": "pickle",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",  # as a stream
    b"\x93NUMPY": "npy",
}
_FORMAT_BY_SUFFIX = dict.fromkeys((".csv", ".tsv", ".txt"), "CSV") | dict.fromkeys((".pkl", ".pickle"), "pickle")
_FORMAT_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_TABLE_FORMATS = ("CSV", "Parquet", "Arrow", "JSON Lines")
_DATA_SUFFIXES = ".npz .h5 .hdf5 .pkl .pickle .pt .pth .csv .tsv .parquet .arrow .feather .jsonl .ndjson"
_FALLBACK_SUFFIXES = ".npy .json"  # beside data files, these hold metadata
_CORRUPTION_ERRORS = (
    *(OSError, EOFError, ValueError, KeyError, TypeError, IndexError, AttributeError, RuntimeError, OverflowError),
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def open_dataset(path: Path, source: Source) -> Iterator[RawDataset]:
    """Yield the columns at `path`, which are readable inside the block. Any error there is reported with `path`."""
    try:
        with ExitStack() as stack:
            yield _read_directory(path, source) if path.is_dir() else _read_files([path], source, stack)
    except UserError as error:
        raise UserError(f"cannot use {path}: {error}") from None
    except PermissionError as error:
        raise UserError(f"cannot read {path}: permission denied.") from error
    except MemoryError as error:
        raise UserError(f"{path} does not fit in memory. Keep fewer episodes, or use a larger machine.") from error
    except _CORRUPTION_ERRORS as error:
        raise UserError(f"cannot read {path}: the file is truncated or damaged ({error}). Copy it again.") from error


def read_objects(content: Any, source: Source) -> RawDataset:
    """Read a DataFrame, or whatever a pickle may hold."""
    if hasattr(content, "iloc"):
        return tables.read_tables([tables.split_frame(content)], "DataFrame", source)
    return read_content(content, "arrays", source)


def _read_directory(directory: Path, source: Source) -> RawDataset:
    if find_data_directory(directory):
        return read_minari(directory, source)
    is_lerobot = (directory / "meta/info.json").is_file()
    paths = [path for path in directory.glob("data/*/*" if is_lerobot else "*") if not path.name.startswith(".")]
    groups = (
        [path for path in paths if path.suffix.lower() in names.split()]
        for names in (_DATA_SUFFIXES, _FALLBACK_SUFFIXES)
    )
    paths = sorted(next(filter(None, groups), []), key=get_natural_sort_key)
    if len({path.suffix.lower() for path in paths}) != 1:
        raise UserError(
            "the directory holds neither a Minari or LeRobot dataset nor data files of one kind. Give the directory "
            "that has data/metadata.json or meta/info.json, one with only your data files, or a file."
        )
    raw = _read_files(paths, source, None)
    if is_lerobot and (directory / "videos").is_dir():
        raw.caveats.append("its videos are not read")
    return raw


def _read_files(paths: list[Path], source: Source, stack: ExitStack | None) -> RawDataset:
    """With a `stack`, the one file stays open in it. Otherwise each file is one segment of the rows."""
    if (format := _detect_format(paths[0])) in _TABLE_FORMATS:
        return tables.read_tables((_read_blocks(path, format, source) for path in paths), format, source)
    if stack:
        return read_content(_load_content(paths[0], stack), format, source)

    def load_contents() -> Iterator[Mapping[str, Any]]:
        for path in paths:
            with ExitStack() as file_stack:
                yield _load_content(path, file_stack)

    raw = RawDataset.create(f"directory of {format}", source)
    raw.concatenate(read_segments(raw, load_contents(), "files"))
    if raw.final_observations:  # a file with a final observation holds one episode
        raw.columns["groups"] = raw.columns.pop("files")
    return raw


def _detect_format(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(8)
    if not header:
        raise UserError("the file is empty. Copy or export it again.")
    if h5py.is_hdf5(path):
        return "HDF5"
    if header.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                raise UserError("the file is a spreadsheet's workbook. Save its sheet as CSV UTF-8.")
            return "torch" if any(name.endswith("/data.pkl") for name in archive.namelist()) else "npz"
    formats = (format for magic, format in _FORMAT_BY_MAGIC.items() if header.startswith(magic))
    if format := next(formats, _FORMAT_BY_SUFFIX.get(path.suffix.lower())):
        return format
    raise UserError(
        "the format is unknown. Give a directory, or a CSV, JSON Lines, Parquet, Arrow, HDF5, .npz, .npy, pickle or "
        "torch file."
    )


def _read_blocks(path: Path, format: str, source: Source) -> Iterator[Any]:
    if format == "CSV":
        return read_csv_blocks(path, source.columns or {})
    return tables.read_json_blocks(path) if format == "JSON Lines" else tables.read_arrow_blocks(path, format)


def _load_content(path: Path, stack: ExitStack) -> Any:
    if (format := _detect_format(path)) == "HDF5":
        return stack.enter_context(h5py.File(path))
    if format == "npz":
        return list_npz_arrays(stack.enter_context(zipfile.ZipFile(path)))
    return {"torch": load_torch, "legacy torch": load_legacy_torch, "npy": load_npy, "pickle": load_pickle}[format](
        path
    )
