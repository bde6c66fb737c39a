"""Logs as people really keep them read back as the episodes that they hold, or are refused with the remedy."""

import os
import pickle
import tempfile
from collections import deque, namedtuple
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import run_cli, write_hdf5
from writers import flat, follow_advice, play_episodes, random_episodes

import offline_udrl as udrl

FLAGS = ("terminations", "truncations")


def join_steps(episodes):
    return {key: item for key, item in flat(episodes).items() if key != "next_observations"}


def build_table(episodes, cells=False):
    columns, lengths = join_steps(episodes), [len(item["rewards"]) for item in episodes]
    frame = {"Episode ID": np.repeat([f"1.{'1' + '0' * i}" for i in range(len(lengths))], lengths), "note": "a, b"}
    frame["t"] = np.concatenate([np.arange(n) for n in lengths])
    for name, values in columns.items():
        if values.ndim == 1 or cells:
            frame[name] = values.tolist()
        else:
            frame |= {f"{name}_{i}": values[:, i].astype(float) for i in reversed(range(values.shape[1]))}
    return pd.DataFrame(frame)


def save_as(path, suffix, write):
    write(f"{path}{suffix}")
    return f"{path}{suffix}"


def write_arrow_stream(path, frame):
    with pa.ipc.new_stream(path, (stored := pa.table(frame)).schema) as file:
        file.write(stored)


def pad_episodes(episodes, fill=0.0, mode="constant", mask=True):
    longest = max(len(item["rewards"]) for item in episodes) + 2
    parts = [join_steps([item]) | ({"mask": np.ones(len(item["rewards"]), bool)} if mask else {}) for item in episodes]

    def pad(values):
        options = {"constant_values": fill if values.dtype.kind == "f" else 0} if mode == "constant" else {}
        return np.pad(values, [(0, longest - len(values))] + [(0, 0)] * (values.ndim - 1), mode, **options)

    return {key: np.stack([pad(item[key]) for item in parts]) for key in parts[0]}


def write_groups(path, episodes):
    columns = {f"data/demo_{i * 5}/{key}": item for i, episode in enumerate(episodes) for key, item in episode.items()}
    return write_hdf5(path, **columns, **{"mask/train": [0, 1]})


def write_directory(path, episodes, write, suffix):
    Path(path).mkdir()
    Path(path, "README.md").write_text("notes")
    for index, item in enumerate(episodes):
        write(f"{path}/episode_{index * 5}{suffix}", item)
    return path


def write_with_indices(path, episodes):
    columns = {key: np.concatenate([item[key] for item in episodes]) for key in episodes[0]}
    np.savez(path, **columns, indices=np.cumsum([len(item["rewards"]) for item in episodes])[:-1])
    return f"{path}.npz"


def build_tuples(episodes, *order):
    columns = flat(episodes)
    return list(zip(*(columns[key] if columns[key].ndim > 1 else columns[key].tolist() for key in order), strict=True))


def add_placeholder_rows(episodes, first):
    """Each episode gets a row for its last observation, and the placeholders go into its first row or its last."""

    def rows(item):
        edge = np.arange(len(item["observations"])) == 0
        at = 0 if first else len(item["rewards"])
        filled = {key: np.insert(item[key], at, 0, axis=0) for key in ("actions", "rewards")}
        flags = {"is_first": edge, "is_last": edge[::-1], "is_terminal": edge[::-1] & item["terminations"][-1]}
        return {"observation": item["observations"], **filled, **flags}

    return {key: np.concatenate([rows(item)[key] for item in episodes]) for key in rows(episodes[0])}


def add_reset_rows(episodes):
    def rows(item):
        return {
            key: item[key] if key == "observations" else np.insert(item[key], len(item[key]), 0, axis=0) for key in item
        }

    return {key: np.concatenate([rows(item)[key] for item in episodes]) for key in episodes[0]}


GYM_ORDER = ("observations", "actions", "rewards", "next_observations", *FLAGS)
Step = namedtuple("Step", "state action next_state reward terminated truncated")
LAYOUTS = {
    "DataFrame": lambda path, e: build_table(e),
    "DataFrame with an index": lambda path, e: build_table(e).set_index(["Episode ID", "t"]),
    "DataFrame of lists": lambda path, e: build_table(e, cells=True),
    "DataFrame in step order": lambda path, e: build_table(e).sort_values("t", kind="stable"),
    "csv": lambda path, e: save_as(path, ".csv", build_table(e).to_csv),
    "csv of lists": lambda path, e: save_as(path, ".csv", build_table(e, cells=True).to_csv),
    "csv from a spreadsheet": lambda path, e: save_as(
        path,
        ".CSV",
        lambda at: build_table(e).to_csv(at, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    ),
    "parquet": lambda path, e: save_as(path, "", build_table(e).to_parquet),
    "parquet of lists": lambda path, e: save_as(path, "", build_table(e, cells=True).to_parquet),
    "arrow": lambda path, e: save_as(path, "", build_table(e, cells=True).to_feather),
    "arrow stream": lambda path, e: save_as(path, "", lambda at: write_arrow_stream(at, build_table(e))),
    "masked": lambda path, e: write_hdf5(path, **pad_episodes(e, fill=7.0)),
    "masked and flattened": lambda path, e: {k: v.reshape(-1, *v.shape[2:]) for k, v in pad_episodes(e).items()},
    "masked, time first": lambda path, e: {key: item.swapaxes(0, 1) for key, item in pad_episodes(e).items()},
    "lengths": lambda path, e: (
        pad_episodes(e, fill=7.0, mask=False) | {"lengths": np.array([len(item["rewards"]) for item in e])}
    ),
    "zeros": lambda path, e: [{k: v[i] for k, v in pad_episodes(e, mask=False).items()} for i in range(len(e))],
    "minus one": lambda path, e: [
        {k: v[i] for k, v in pad_episodes(e, -1.0, mask=False).items()} for i in range(len(e))
    ],
    "NaN": lambda path, e: [{k: v[i] for k, v in pad_episodes(e, np.nan, mask=False).items()} for i in range(len(e))],
    "repeated": lambda path, e: [
        {k: v[i] for k, v in pad_episodes(e, mode="edge", mask=False).items()} for i in range(len(e))
    ],
    "groups": write_groups,
    "one group": lambda path, e: write_hdf5(path, **{f"_meta/{key}": item for key, item in flat(e).items()}),
    "folder of npz": lambda path, e: write_directory(path, e, lambda at, item: np.savez(at, **item), ".npz"),
    "folder of csv": lambda path, e: write_directory(path, e, lambda at, item: build_table([item]).to_csv(at), ".csv"),
    "indices": write_with_indices,
    "tuples": lambda path, e: save_as(
        path, "", lambda at: Path(at).write_bytes(pickle.dumps(deque(build_tuples(e, *GYM_ORDER))))
    ),
    "lists of tuples": lambda path, e: [build_tuples([item], *GYM_ORDER) for item in e],
    "named tuples": lambda path, e: [
        Step(*item) for item in build_tuples(e, *GYM_ORDER[:2], GYM_ORDER[3], "rewards", *FLAGS)
    ],
    "torch": lambda path, e: save_as(
        path, "", lambda at: torch.save([{k: torch.tensor(v) for k, v in item.items()} for item in e], at)
    ),
    "torch with arrays": lambda path, e: save_as(path, "", lambda at: torch.save(flat(e), at)),
    "interleaved": lambda path, e: (
        build_table(e)
        .rename(columns={"Episode ID": "env_id"})
        .assign(env_id=lambda f: f["env_id"].str.len())
        .sort_values("t", kind="stable")
    ),
    "lagged rows": lambda path, e: add_placeholder_rows(e, first=True),
    "closing rows": lambda path, e: add_placeholder_rows(e, first=False),
}


def assert_holds(data, episodes):
    assert data.lengths.tolist() == [len(item["rewards"]) for item in episodes]
    assert (data.endings == 0).tolist() == [item["terminations"][-1] for item in episodes]
    for name in ("observations", "actions", "rewards"):
        assert np.allclose(getattr(data, name).ravel(), flat(episodes)[name].ravel(), rtol=1e-14, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6)
@given(st.lists(st.integers(3, 9), min_size=4, max_size=6, unique=True), st.booleans(), st.integers(0, 1000))
def test_random_episodes_read_back_equal(layout, lengths, discrete, seed):
    episodes = random_episodes(lengths, discrete, seed)
    assert_holds(udrl.load_dataset(LAYOUTS[layout](f"{tempfile.mkdtemp(dir='.')}/set", episodes)), episodes)


@pytest.mark.parametrize("keys", [(), ("next_observations",)])
@pytest.mark.parametrize("axis", [0, 1])
def test_parallel_environments_are_read_lane_by_lane(axis, keys):
    episodes = play_episodes("CartPole-v1", 30)
    streams = [{key: item[:100] for key, item in flat(episodes[start::3]).items()} for start in range(3)]
    columns = {key: np.stack([item[key] for item in streams], 1 - axis) for key in (*episodes[0], *keys)}
    data = udrl.load_dataset(columns, env="CartPole-v1") if keys else follow_advice(columns, axis, env="CartPole-v1")
    lengths = [np.array([len(item["rewards"]) for item in episodes[start::3]]) for start in range(3)]
    assert data.lengths[data.complete].tolist() == [n for values in lengths for n in values[np.cumsum(values) <= 100]]


def test_axis_that_nothing_shows_is_asked_for():
    rng = np.random.default_rng(0)
    columns = {"obs": rng.normal(size=(20, 30, 4)), "act": rng.normal(size=(20, 30, 1)), "rew": np.ones((20, 30))}
    with pytest.raises(udrl.UserError, match=r"dataset\.time_axis=1"):
        udrl.load_dataset(columns)
    assert udrl.load_dataset(columns, time_axis=1).lengths.tolist() == [30] * 20


def test_users_own_names_work_from_the_command_line(capsys):
    frame = build_table(episodes := random_episodes([4, 6, 5], discrete=True)).drop(columns=["Episode ID", *FLAGS])
    values = {
        "observations_0": "x",
        "observations_1": "y",
        "observations_2": "z",
        "actions": "u",
        "rewards": "r",
        "t": "k",
    }
    frame.rename(columns=values).to_csv("log.csv", index=False)
    with pytest.raises(udrl.UserError, match=r"columns are note, k, z, y, x, u, r\..*dataset\.columns=\{observations"):
        udrl.load_dataset("log.csv")
    run_cli(
        "inspect",
        "dataset.source=log.csv",
        "dataset.columns={observations:[x,y,z],actions:u,rewards:r,steps:k}",
        "format=json",
    )
    assert '"episodes": 3' in capsys.readouterr().out
    data = udrl.load_dataset("log.csv", columns={"observations": ["x", "y", "z"], "actions": "u", "steps": "k"})
    assert np.array_equal(data.observations, flat(episodes)["observations"])


@pytest.mark.parametrize("next_observation", [False, True])
@pytest.mark.parametrize(("name", "inverted"), [("game_over", False), ("fertig", False), ("alive", True)])
def test_unknown_end_flag_is_never_guessed_past_and_the_advice_works(name, inverted, next_observation):
    columns = (flat if next_observation else join_steps)(episodes := play_episodes("CartPole-v1", 40))
    columns[name] = (columns.pop("terminations") | columns.pop("truncations")) != inverted
    load = udrl.load_dataset if next_observation else follow_advice  # the next observations show the same ends
    data = load(columns, env="CartPole-v1", time_limit=500)
    assert data.lengths.tolist() == [len(episode["rewards"]) for episode in episodes] and data.complete.all()


def test_rows_that_only_reset_are_left_out_once_the_user_says_so():
    data = follow_advice(add_reset_rows(episodes := random_episodes([3, 4, 5, 6])))
    assert_holds(data, episodes)
    assert np.array_equal(data.final_observations, [episode["observations"][-1] for episode in episodes])
    assert data.info.excluded_rows == {"only reset the environment": 4}


def test_unknown_mask_is_never_guessed_past_and_other_flags_are_ignored():
    columns = pad_episodes(episodes := random_episodes([4, 7, 5]), fill=7.0)
    columns["keep"] = columns.pop("mask")
    with pytest.raises(udrl.UserError, match="mask:keep"):
        udrl.load_dataset(columns, time_axis=1)
    assert_holds(udrl.load_dataset(columns, columns={"mask": "keep"}), episodes)
    assert_holds(udrl.load_dataset(build_table(episodes).assign(explored=np.arange(16) % 3 == 1)), episodes)


@pytest.mark.parametrize("name", ["not_done", "masks", "discount"])
def test_flags_of_going_on_are_inverted(name):
    columns = join_steps(episodes := play_episodes("CartPole-v1", 6))
    del columns["truncations"]
    columns[name] = 1.0 - columns.pop("terminations")
    assert_holds((follow_advice if name == "masks" else udrl.load_dataset)(columns, env="CartPole-v1"), episodes)


def test_tuples_flag_may_be_one_minus_done():
    episodes = play_episodes("CartPole-v1", 5)
    steps = [(*item[:4], 1.0 - item[4]) for item in build_tuples(episodes, *GYM_ORDER)]
    assert_holds(follow_advice(steps, choice=1), episodes)


def test_scalar_next_observation_may_come_before_the_reward():
    episodes = play_episodes("FrozenLake-v1", 20)
    steps = build_tuples(episodes, "observations", "actions", "next_observations", "rewards", *FLAGS)
    assert_holds(udrl.load_dataset(steps), episodes)


def test_closing_row_may_repeat_the_last_action():
    columns = add_placeholder_rows(episodes := random_episodes([4, 6, 5]), first=False)
    columns["actions"][columns["is_last"]] = columns["actions"][np.roll(columns["is_last"], -1)]
    assert_holds(udrl.load_dataset(columns), episodes)


def test_state_of_zero_is_not_padding():
    episodes = play_episodes("FrozenLake-v1", 30)
    assert_holds(udrl.load_dataset(join_steps(episodes)), episodes)
    assert_holds(udrl.load_dataset(pad_episodes(episodes, mask=False), time_axis=1), episodes)


def test_first_rows_that_may_be_placeholders_are_asked_about():
    episodes = random_episodes([6] * 12, discrete=True)
    for item in episodes:
        item["actions"][0], item["rewards"][:-1] = 0, 0
    with pytest.raises(udrl.UserError, match=r"dataset\.rows=lagged"):
        udrl.load_dataset(episodes)
    assert_holds(udrl.load_dataset(episodes, rows="steps"), episodes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs;action;reward;done\n1,500;1;1;1\n", "row 1 of the column obs holds '1,500'.*decimal separator"),
        ("obs;action;reward;done\n0,5;1;1;0\n1.234;1;1;1\n", "row 2 of the column obs holds '1.234'"),
        ("My run\nx,action,reward,done\n1,1,1,1\n", "no observations. The columns are x, action"),
        ("obs,action,reward,reward,done\n1,1,1,2,1\n", "two columns named reward"),
        ("obs,action,reward,done\n1,1,1,0\n1,1,1,0,4,4\n", "header's columns"),
        ("episode,obs,action,reward\na,1,1,1\n,2,1,1\n", "row 2 of the column episode is empty"),
        ("episode,obs,action,reward\na,1,1,1\nTotal,1,1,1\n", "last row is a total"),
        ("episode,obs,action,reward\na,1,1,1\na,,,\na,2,1,1\n", "observations hold NaN"),
        ("obs,action,reward,done\n1,1,(0.5),1\n", "not a number"),
        ("obs,action,reward,done\n1,1,,0\n2,1,1,1\n", "rewards hold NaN"),
        ("obs,action,reward,done\n__import__('os').mkdir('ran'),1,1,1\n", "not a number"),
    ],
)
def test_table_that_cannot_be_read_names_the_cause(text, message):
    Path("log.csv").write_text(text)
    with pytest.raises(udrl.UserError, match=message):
        udrl.load_dataset("log.csv")
    assert not Path("ran").exists()


class DirectoryPayload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_new_format_runs_code():
    Path("folder").mkdir()
    np.savez("folder/episode_0.npz", observations=np.array([DirectoryPayload()]), actions=[0], rewards=[0])
    for zipped in (True, False):
        torch.save({"observations": DirectoryPayload()}, f"{zipped}.pt", _use_new_zipfile_serialization=zipped)
    Path("deque.pkl").write_bytes(pickle.dumps(deque([DirectoryPayload()])))
    planted = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": pickle.dumps(DirectoryPayload()),
    }
    write_arrow_stream(
        "set.arrow", pa.table([[1]], schema=pa.schema([pa.field("observations", pa.int64(), metadata=planted)]))
    )
    for path in ("folder", "True.pt", "False.pt", "deque.pkl", "set.arrow"):
        with pytest.raises(udrl.UserError):
            udrl.load_dataset(path)
    assert not Path("ran").exists()


def test_table_longer_than_a_block_keeps_its_episodes(monkeypatch):
    monkeypatch.setattr("offline_udrl.sources.readers.tables.count_block_rows", lambda _: 5)
    build_table(episodes := random_episodes([9, 14, 3, 8])).to_csv("log.csv")
    assert_holds(udrl.load_dataset("log.csv"), episodes)


def test_path_names_a_column_inside_a_group():
    episodes = random_episodes([4, 5])
    with h5py.File(write_groups("demos.h5", episodes), "a") as file:
        for demo in file["data"].values():
            demo["seen/arm"], demo["seen/camera"] = demo.pop("observations")[:], np.zeros((1, 99, 99))
    assert_holds(udrl.load_dataset("demos.h5", columns={"observations": "seen/arm"}), episodes)


def test_some_of_the_numbered_columns_can_be_chosen():
    states, rows = np.random.default_rng(0).normal(size=(40, 4)).cumsum(0).astype(np.float32), np.arange(40)
    build_table = pd.DataFrame(states).add_prefix("obs_").assign(action=rows % 2, reward=1.0, episode=rows // 20)
    data = udrl.load_dataset(build_table, columns={"observations": ["obs_0", "obs_1"]})
    assert np.array_equal(data.observations, states[:, :2])
