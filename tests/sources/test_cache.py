"""The cache never serves what a file no longer holds, and never pulls an entry from under a job."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from writers import d4rl, random_episodes

import offline_udrl as udrl


def test_changed_file_is_never_served_from_the_cache():
    path = d4rl("set", random_episodes([4, 5]))
    time.sleep(0.05)
    before, stamp = udrl.load_dataset(path), Path(path).stat()
    assert isinstance(udrl.load_dataset(path).rewards.base, np.memmap)
    with h5py.File(path, "r+") as file:
        file["rewards"][0] = 1234
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = udrl.load_dataset(path)
    assert Path(path).stat().st_size == stamp.st_size
    assert after.rewards[0] == 1234 and after.info.hash != before.info.hash


def test_cache_drops_only_old_entries_of_deleted_files():
    paths = [Path(d4rl(name, random_episodes([4, 5]))) for name in ("kept", "recent", "gone", "next")]
    time.sleep(0.05)
    entries = [Path(udrl.load_dataset(path).rewards.base.filename).parent for path in paths[:3]]
    for entry in entries[::2]:
        os.utime(entry, (0, 0))
    for path in paths[1:3]:
        path.unlink()
    udrl.load_dataset(paths[3])
    assert [entry.exists() for entry in entries] == [True, True, False]


def settled(path, seed=0):
    """A file is cached only once its clock has moved on."""
    d4rl(path, random_episodes([4, 5], seed=seed))
    time.sleep(0.05)
    return path


@pytest.mark.parametrize("name", ["observations.npy", "rewards.npy", "info.json"])
def test_damaged_entry_is_made_again(name):
    first = udrl.load_dataset(settled("set"))
    expected, file = (
        (first.observations.copy(), first.rewards.copy(), first.info),
        Path(first.rewards.base.filename).with_name(name),
    )
    content = file.read_bytes()
    file.write_bytes(
        content.replace(b"flat HDF5", b"flat HDF6") if name == "info.json" else content[:-2] + b"\x11" + content[-1:]
    )
    again = udrl.load_dataset("set")
    assert np.array_equal(again.observations, expected[0]) and np.array_equal(again.rewards, expected[1])
    assert again.info == expected[2] and isinstance(again.rewards.base, np.memmap)


def test_entry_outlives_its_file_for_as_long_as_a_job_uses_it():
    data = udrl.load_dataset(settled("set"))
    for_a_worker, entry = pickle.dumps(data), Path(data.rewards.base.filename).parent
    script = "import offline_udrl; offline_udrl.inspect('set')"
    settled("set", seed=1)
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.array_equal(pickle.loads(for_a_worker).rewards, data.rewards)
    del data
    udrl.load_dataset(settled("set", seed=2))
    assert not entry.exists()
