"""Finding standard datasets on this machine, and fetching those that are not."""

import http.client
import logging
import os
import shutil
import urllib.request
from pathlib import Path

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.progress import create_progress_bars
from offline_udrl.sources.presets import D4RL_URL
from offline_udrl.sources.readers.minari import is_complete_dataset

log = logging.getLogger(__name__)


def _list_directories(variable: str, default: str) -> list[Path]:
    """Return the directories to search. New datasets go to the first."""
    configured = [Path(os.environ[variable])] if os.environ.get(variable) else []
    return [*configured, Path("datasets"), Path.home() / default]


def list_minari_directories() -> list[Path]:
    return _list_directories("MINARI_DATASETS_PATH", ".minari/datasets")


def find_minari(dataset_id: str) -> Path | None:
    return next(
        (
            directory / dataset_id
            for directory in list_minari_directories()
            if is_complete_dataset(directory / dataset_id)
        ),
        None,
    )


def fetch_d4rl(file_name: str, mirror: str | None) -> Path:
    import h5py

    paths = [directory / file_name for directory in _list_directories("D4RL_DATASET_DIR", ".d4rl/datasets")]
    for path in filter(Path.exists, paths):
        try:
            with h5py.File(path):
                return path
        except OSError:
            log.warning("%s is incomplete, so it is not used", path)
    url = f"{(mirror or D4RL_URL).rstrip('/')}/{file_name}"
    try:
        with (
            files.replace_atomically(paths[0]) as partial,
            urllib.request.urlopen(url, timeout=30) as response,
            create_progress_bars() as progress,
        ):
            size = int(response.headers.get("Content-Length", 0))
            task = progress.add_task(f"downloading {file_name}", total=size or None)
            with partial.open("wb") as file:
                while block := response.read(2**20):
                    progress.advance(task, file.write(block))
            if partial.stat().st_size < size:
                raise OSError(f"the connection was cut after {partial.stat().st_size:,} of {size:,} bytes")
            h5py.File(partial).close()  # an error page sent with status 200 is not a dataset
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot download {url}: {error}. D4RL's host is often down. Put a copy at {paths[0]}, or name "
            f"a directory on the web that has {file_name}, as in dataset.mirror=https://example.org/d4rl."
        ) from error
    return paths[0]


def fetch_minari(dataset_id: str, mirror: str | None, owner: str | None = None) -> Path:
    """`mirror` is the address of a Hugging Face endpoint. Another `owner`'s datasets get their own directory."""
    remote = os.environ.get("MINARI_REMOTE") or "hf://farama-minari"
    local_id = dataset_id if owner is None or f"hf://{owner}" == remote else f"{files.make_slug(owner)}/{dataset_id}"
    if path := find_minari(local_id):
        return path
    if owner is None and not remote.startswith("hf://"):
        raise UserError(
            f"{dataset_id} is not on this machine, and MINARI_REMOTE={remote} is not on Hugging Face, the only host "
            f"that we download from. Run `minari download {dataset_id}` first, or unset MINARI_REMOTE."
        )
    owner = owner or remote.removeprefix("hf://")
    from huggingface_hub import snapshot_download

    target = list_minari_directories()[0] / local_id
    repository, _, subpath = dataset_id.partition("/")
    log.info("downloading %s", dataset_id)
    try:
        with files.replace_atomically(target) as partial:
            staging = partial / "download"
            snapshot_download(
                f"{owner}/{repository}",
                repo_type="dataset",
                allow_patterns=f"{subpath}/data/*".lstrip("/"),
                local_dir=staging,
                endpoint=mirror and mirror.rstrip("/"),
                token=False if mirror else None,  # a user's token is for the hub alone
            )
            if not is_complete_dataset(staging / subpath):
                raise OSError("the server has no complete dataset of that name")
            (staging / subpath / "data").rename(partial / "data")
            shutil.rmtree(staging)
            if target.exists():
                backup = target.rename(partial.with_name(partial.name.replace(".partial", ".incomplete")))
                log.warning("%s was incomplete and is now at %s", target, backup)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise UserError(
            f"{dataset_id} is not on this machine and cannot be downloaded: {str(error).strip().splitlines()[0]}. "
            f"Check the name, set dataset.mirror, or put the dataset at {target}."
        ) from error
    return target
