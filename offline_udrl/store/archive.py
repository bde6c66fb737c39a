"""A store's records as one small file, to commit or to publish beside a paper. It holds no weights."""

import lzma
import os
import tarfile
import tempfile
from pathlib import Path

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.store.records import RunRecord
from offline_udrl.store.run import FAILURE_RECORD, RUN_RECORD
from offline_udrl.store.store import RUNS, UNAVAILABLE_RECORD, Store

ARCHIVE_NAME = "records.tar.xz"
MAX_BYTES = 2**31  # once unpacked


def has_records(root: Path) -> bool:
    """Return whether the output directory `root` holds runs or an archive of them."""
    return (root / ARCHIVE_NAME).exists() or Store(root).has_runs()


def open_store(root: Path, temporary_directory: Path) -> Store:
    """Return a store with all the records of `root`. If it has only an archive, that goes to `temporary_directory`."""
    if (store := Store(root)).has_runs() or not (root / ARCHIVE_NAME).exists():
        restore_records(root)
        return store
    _unpack(root / ARCHIVE_NAME, temporary_directory)
    return Store(temporary_directory)


def pack_records(store: Store, root: Path) -> Path:
    """Write all the records of `store` into the archive of the output directory `root`, and return its path."""

    def remove_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    variants = store.list_variants()
    directories = [store.root / RUNS, *(variant.directory for variant in variants)]  # format 1 kept some elsewhere
    paths = sorted({path for directory in directories for path in directory.rglob("*.json")})
    # A run's directory counts even when it is empty, since it shows as missing in the table.
    run_directories = [run.directory for variant in variants for run in variant.list_runs()]
    with files.replace_atomically(root / ARCHIVE_NAME) as partial, tarfile.open(partial, "w:xz") as archive:
        for path in (*run_directories, *paths):
            archive.add(path, path.relative_to(store.root).as_posix(), recursive=False, filter=remove_owner)
    return root / ARCHIVE_NAME


def restore_records(root: Path) -> None:
    """Extract into `root` each record of its archive that it lacks, so that new runs join the packed ones.

    A seed that was trained again in `root` keeps its own records alone, since the archive's are of another policy.
    """
    if not (root / ARCHIVE_NAME).exists():
        return
    with tempfile.TemporaryDirectory() as temporary:
        _unpack(root / ARCHIVE_NAME, unpacked := Path(temporary))
        for directory, _, names in unpacked.walk():
            target = root / directory.relative_to(unpacked)
            local, packed = (RunRecord.read_optional(parent / RUN_RECORD) for parent in (target, directory))
            if local and local.policy != (packed and packed.policy):
                continue
            # These describe the last attempt, so the archive's are outdated once there has been another.
            outdated = {FAILURE_RECORD, UNAVAILABLE_RECORD} if target.exists() else set()
            target.mkdir(parents=True, exist_ok=True)
            for name in names:
                if name.endswith(".json") and name not in outdated and not (target / name).exists():
                    files.write(target / name, (directory / name).read_bytes())
                    status = (directory / name).stat()  # evaluations are ordered by their modification times
                    os.utime(target / name, ns=(status.st_atime_ns, status.st_mtime_ns))


def _unpack(path: Path, directory: Path) -> None:
    try:
        with tarfile.open(path, "r:xz") as archive:
            byte_count = 0
            for member in archive:
                if (byte_count := byte_count + member.size + 4096) > MAX_BYTES:
                    raise UserError(f"{path} unpacks to more than the limit of {MAX_BYTES // 2**30} GiB.")
                archive.extract(member, directory, filter="data")
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from error
