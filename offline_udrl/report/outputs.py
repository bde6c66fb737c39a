"""Write tables and figures into a directory that may also hold the user's files.

A manifest has the hash of each file that we wrote. Any other file, and any of ours that was edited, is never replaced
or deleted.
"""

import contextlib
import hashlib
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.store.archive import has_records
from offline_udrl.store.records import ManifestRecord

log = logging.getLogger(__name__)

MANIFEST = ".outputs.json"
BACKUP_DIRECTORY = "previous-report"
Manifest = dict[str, list[str]]  # file name -> SHA-256 hashes of the contents that we may have left there

# A report has no manifest if release 0.1 or 0.2 wrote it, or if it was copied without hidden files.
_REPORT_SIGNATURES = {
    ".csv": rb"(dataset,method|method,(iqm|over|trial)|Dataset|seed,steps),",
    ".md": rb"\| (Dataset|Method) \|",
    ".tex": rb"% Needs \\usepackage\{booktabs\}",
    ".html": rb"(?s).*<title>Offline UDRL report",
    ".png": rb"(?s).*Matplotlib",
    ".pdf": rb"(?s).*Matplotlib",
}


def check_outputs(directory: Path, names: Iterable[str]) -> None:
    """Raise `UserError` if writing any of `names` into `directory` would replace a file of the user's."""
    if existing_names := [name for name in names if (directory / name).exists()]:
        with _lock_manifest(directory) as manifest:
            _find_unlisted_report_files(directory, existing_names, manifest)


def write_outputs(directory: Path, contents: Mapping[str, str | bytes], obsolete_names: Iterable[str] = ()) -> None:
    """Write `contents`, by file name, and delete those of `obsolete_names` that we wrote earlier.

    Raises:
        UserError: If that would replace a file of the user's. Nothing is written then.
    """
    encoded = {name: content.encode() if isinstance(content, str) else content for name, content in contents.items()}
    hashes = {name: [hashlib.sha256(content).hexdigest()] for name, content in encoded.items()}
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_manifest(directory) as manifest:
        if unlisted_names := _find_unlisted_report_files(directory, encoded, manifest):
            _back_up_files(directory, unlisted_names)
        # Both versions of each file are listed until all are written, so that a kill leaves none unrecognised.
        pending = {name: manifest.get(name, []) + hashes[name] for name in hashes}
        ManifestRecord(files=manifest | pending).write(directory / MANIFEST)
        for name, content in encoded.items():
            files.write(directory / name, content)
        for name in set(obsolete_names) - encoded.keys():
            if _is_listed(directory / name, manifest):
                (directory / name).unlink()
            manifest.pop(name, None)
        ManifestRecord(files=manifest | hashes).write(directory / MANIFEST)


def read_output(directory: Path, name: str) -> bytes | None:
    """Return the content of a file that an earlier report wrote, or None if there is none."""
    with contextlib.suppress(UserError, FileNotFoundError):
        check_outputs(directory, [name])
        return (directory / name).read_bytes()
    return None


@contextlib.contextmanager
def _lock_manifest(directory: Path) -> Iterator[Manifest]:
    with filelock.FileLock(directory / ".outputs.lock"):
        yield ManifestRecord.read(directory / MANIFEST).files if (directory / MANIFEST).exists() else {}


def _is_listed(path: Path, manifest: Manifest) -> bool:
    if path.name not in manifest or not path.is_file():
        return False
    return hashlib.sha256(path.read_bytes()).hexdigest() in manifest[path.name]


def _find_unlisted_report_files(directory: Path, names: Iterable[str], manifest: Manifest) -> list[str]:
    """Return those of `names` that belong to a report with no manifest, and raise `UserError` for the user's files."""
    has_unlisted_report = has_records(directory) and "summary.csv" not in manifest
    report_names: list[str] = []
    user_names: list[str] = []
    for path in (directory / name for name in names):
        if path.exists() and not _is_listed(path, manifest):
            is_report_file = has_unlisted_report and _has_report_signature(path)
            (report_names if is_report_file else user_names).append(path.name)
    if user_names:
        raise UserError(
            f"out={directory} has {', '.join(user_names)}, which offline_udrl did not write or which you have edited "
            "since, and the output would replace that. Move or rename it, or set out= to another directory."
        )
    return report_names


def _has_report_signature(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(_REPORT_SIGNATURES[path.suffix], file.read(2**22)) is not None


def _back_up_files(directory: Path, names: list[str]) -> None:
    """Copy files that look like a report's before they are replaced, since the user may have edited them."""
    version = files.hash_json([hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in names])
    (backup := directory / f"{BACKUP_DIRECTORY}-{version[:6]}").mkdir(exist_ok=True)
    for name in names:
        shutil.copy2(directory / name, backup)
    log.info("the earlier report is kept in %s", backup)
