"""Every format reads back equal, bad files are refused, and data never runs code."""

import json
import os
import pickle
import shutil
import tempfile
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import write_hdf5
from writers import d3rlpy_1, d3rlpy_2, d4rl, flat, minari, npz, pickled, random_episodes

import offline_udrl as udrl
from offline_udrl.sources.collection.writer import _stack_values
from offline_udrl.sources.match import match_environment

WRITERS = {
    "minari hdf5": minari,
    "minari arrow": lambda path, episodes: minari(path, episodes, "arrow"),
    "minari parquet": lambda path, episodes: minari(path, episodes, "parquet"),
    "d4rl": d4rl,
    "npz": npz,
    "pickle": pickled,
    "pickle 2": lambda path, episodes: pickled(path, episodes, 2),
    "pickle 5": lambda path, episodes: pickled(path, episodes, 5),
    "d3rlpy 1": d3rlpy_1,
    "d3rlpy 2": d3rlpy_2,
    "columns": lambda path, episodes: flat(episodes),
    "episodes": lambda path, episodes: episodes,
}


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.booleans(), st.integers(0, 1000))
def test_random_episodes_read_back_equal(layout, lengths, discrete, seed):
    episodes = random_episodes(lengths, discrete, seed)
    data = udrl.load_dataset(WRITERS[layout](f"{tempfile.mkdtemp(dir='.')}/set", episodes))
    expected = flat(episodes)
    assert data.lengths.tolist() == lengths
    assert data.info.actions.discrete == discrete
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(data, name).ravel(), expected[name].ravel())
    if "d3rlpy" not in layout:
        assert (data.endings == 0).tolist() == [item["terminations"][-1] for item in episodes]
        assert np.array_equal(data.next_observations(np.arange(len(data))), expected["next_observations"])


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_episode_with_no_final_observation_keeps_its_last_step(storage):
    episodes = random_episodes([4, 5, 3])
    expected = flat(episodes)
    episodes[1]["observations"] = episodes[1]["observations"][:-1]
    data = udrl.load_dataset(minari("set", episodes, storage))
    assert np.array_equal(data.observations, expected["observations"]) and np.array_equal(
        data.actions, expected["actions"]
    )
    assert np.isnan(data.final_observations[:, 0]).tolist() == [False, True, False]


NESTED = spaces.Dict(
    OrderedDict(
        z=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2, 2)))),
        a=spaces.Dict({"grid": spaces.MultiDiscrete([2, 3], start=[5, 0]), "on": spaces.MultiBinary(2)}),
    )
)


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_nested_observations_flatten_as_gymnasium_does_and_text_is_left_out(storage):
    NESTED.seed(0)
    samples = [NESTED.sample() for _ in range(5)]
    (episode,) = random_episodes([4])
    episode |= {
        "observations": _stack_values([item | {"mission": "go"} for item in samples]),
        "actions": np.array([[1, 2]] * 4),
    }
    space = spaces.Dict(OrderedDict(**NESTED, mission=spaces.Text(5)))
    data = udrl.load_dataset(minari("set", [episode], storage, space, spaces.MultiDiscrete([2, 3])))
    expected = np.array([spaces.flatten(NESTED, item) for item in samples], np.float32)
    assert np.array_equal(data.observations, expected[:-1])
    assert np.array_equal(data.info.layout.flatten([dict(reversed(item.items())) for item in samples]), expected)
    assert data.info.layout.left_out == ("mission",) and data.info.actions.sizes == (2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(3)}, "9 observations but 3 rewards"),
        ({"rewards": np.array([1, 2, np.nan, *[0] * 6])}, "rewards hold NaN or infinity, first in row 2"),
        ({"observations": np.full((9, 3), 1e300)}, "observations hold NaN or infinity"),
        ({"actions": None}, "no actions"),
        ({"actions": np.array([b"up"] * 9)}, "not plain numbers"),
        ({"terminations": np.full(9, 0.5)}, "other than 0 and 1"),
    ],
)
def test_bad_columns_are_named(changes, message):
    columns = {key: value for key, value in (flat(random_episodes([4, 5])) | changes).items() if value is not None}
    with pytest.raises(udrl.UserError, match=message):
        udrl.load_dataset(write_hdf5(**columns))


@pytest.mark.parametrize("writer", [d4rl, npz, pickled])
def test_truncated_files_are_refused(writer):
    path = Path(writer("set", random_episodes([50, 50])))
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(udrl.UserError, match="truncated"):
        udrl.load_dataset(path)


@pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"a,b\n1,2\n", "format is unknown")])
def test_other_files_are_refused(content, message):
    Path("set.hdf5").write_bytes(content)
    with pytest.raises(udrl.UserError, match=message):
        udrl.load_dataset("set.hdf5")


def test_file_too_large_for_memory_is_refused_before_it_is_read():
    with h5py.File("huge.hdf5", "w") as file:
        for name, shape in (("observations", (10**11, 20)), ("actions", (10**11, 2)), ("rewards", (10**11,))):
            file.create_dataset(name, shape, "f4", chunks=True)
    with pytest.raises(udrl.UserError, match="GiB of memory"):
        udrl.load_dataset("huge.hdf5")


def test_minari_folder_that_lost_an_episode_is_refused():
    shutil.rmtree(Path(minari("set", random_episodes([3, 3]), "arrow"), "data", "1"))
    with pytest.raises(udrl.UserError, match="episode 1 of 2 is missing"):
        udrl.load_dataset("set")


class DirectoryPayload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickle_cannot_run_code():
    Path("set.pkl").write_bytes(pickle.dumps([{"observations": DirectoryPayload()}]))
    np.savez("set.npz", **flat(random_episodes([1])) | {"rewards": np.array([DirectoryPayload()])})
    for path, message in (("set.pkl", "never run"), ("set.npz", "never run")):
        with pytest.raises(udrl.UserError, match=message):
            udrl.load_dataset(path)
    assert not Path("ran").exists()


def test_checkpoint_cannot_run_code():
    import torch

    torch.save({"format": 1, "kind": DirectoryPayload()}, "policy.pt")
    with pytest.raises(udrl.UserError, match="more than tensors"):
        udrl.load_policy("policy.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"entry_point": "planted:make"},
        {"id": "planted:Pendulum-v1"},
        {"additional_wrappers": [{"name": "make", "entry_point": "planted:make", "kwargs": {}}]},
        {
            "additional_wrappers": [
                {
                    "name": "V",
                    "entry_point": "gymnasium.wrappers.rendering:RecordVideo",
                    "kwargs": {"video_folder": "ran"},
                }
            ]
        },
    ],
)
def test_minari_metadata_cannot_run_code(changes, monkeypatch):
    Path("planted.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.syspath_prepend(".")
    spec = json.dumps(json.loads(gym.spec("Pendulum-v1").to_json()) | changes)
    data = udrl.load_dataset(strip_spaces(minari("set", random_episodes([3]), env_spec=spec)))
    with pytest.raises(udrl.UserError, match=r"never run|no environment"):
        match_environment(data)
    assert not Path("ran").exists()


def strip_spaces(path):
    """With no spaces stored, Minari's own loader would build the environment to find them."""
    file = Path(path, "data", "metadata.json")
    file.write_text(
        json.dumps({key: value for key, value in json.loads(file.read_text()).items() if "space" not in key})
    )
    return path


def test_scoring_uses_the_evaluation_environment_with_gymnasiums_own_wrappers():
    scored_in = gym.wrappers.ClipAction(gym.make("Pendulum-v1", g=3.0, max_episode_steps=7)).spec.to_json()
    path = minari("set", random_episodes([3]), env_spec=gym.spec("Pendulum-v1").to_json(), eval_env_spec=scored_in)
    with udrl.load_dataset(path).info.env.make() as env:
        assert (type(env), env.unwrapped.g, env.spec.max_episode_steps) == (gym.wrappers.ClipAction, 3.0, 7)


def test_hash_is_of_the_content_and_not_the_format():
    episodes = random_episodes([4, 5])
    assert (
        len({udrl.load_dataset(write(write.__name__, episodes)).info.hash for write in (d4rl, npz, pickled, minari)})
        == 1
    )


def test_python_objects_in_other_arrangements_read_the_same():
    episodes = random_episodes([4, 5])
    columns = flat(episodes)
    arrangements = (
        {key: [item[key] for item in episodes] for key in episodes[0]},
        [{key: column[row] for key, column in columns.items()} for row in range(9)],
        {key: tuple(column) for key, column in columns.items()},
    )
    assert {udrl.load_dataset(item).info.hash for item in arrangements} == {udrl.load_dataset(episodes).info.hash}


def test_reference_returns_do_not_follow_the_data_into_another_task():
    path = minari(
        "set", random_episodes([3]), env_spec=gym.spec("Pendulum-v1").to_json(), ref_min_score=0, ref_max_score=5
    )
    assert udrl.load_dataset(path, env="Pendulum-v1").info.reference.high == 5
    assert udrl.load_dataset(path, time_limit=400).info.reference is None


def test_dict_or_episode_list_saved_with_np_save_is_read():
    columns = {
        "observations": np.eye(4),
        "actions": np.arange(4.0),
        "rewards": np.ones(4),
        "terminals": np.arange(4) % 2,
    }
    np.save("columns.npy", columns)
    np.save("episodes.npy", [{name: values[start : start + 2] for name, values in columns.items()} for start in (0, 2)])
    for path in ("columns.npy", "episodes.npy"):
        data = udrl.load_dataset(path)
        assert data.lengths.tolist() == [2, 2] and np.array_equal(data.observations, np.eye(4))


def test_npy_file_cannot_run_code_and_needs_column_names():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("executed"),)

    np.save("payload.npy", {"observations": Payload()})
    np.save("plain.npy", np.zeros((5, 3)))
    for path, message in (("payload.npy", "never run"), ("plain.npy", "no column names")):
        with pytest.raises(udrl.UserError, match=message):
            udrl.load_dataset(path)
    assert not Path("executed").exists()


def test_torch_file_in_the_format_before_zip_is_read_and_cannot_run_code():
    table = torch.arange(24.0).reshape(4, 6)  # the columns are strided views of one storage
    columns = {"observations": table[:, 1:5:2], "actions": table.T[0].long() % 4, "rewards": table[:, 5].double()}
    torch.save(columns | {"terminals": torch.arange(4) == 3}, "old.pth", _use_new_zipfile_serialization=False)
    data = udrl.load_dataset("old.pth")
    assert np.array_equal(data.observations, columns["observations"]) and data.returns.tolist() == [56]

    Path("cut.pth").write_bytes(Path("old.pth").read_bytes()[:-3])
    torch.save({"observations": torch.nn.ReLU()}, "module.pth", _use_new_zipfile_serialization=False)
    for path, message in (("cut.pth", "truncated"), ("module.pth", "never run")):
        with pytest.raises(udrl.UserError, match=message):
            udrl.load_dataset(path)
