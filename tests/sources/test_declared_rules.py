"""Shards, misleading columns and the layouts of other libraries give the episodes that were written, or a refusal."""

import base64
import json
import pickle
import sys
import tempfile
import types
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import generate_episodes, run_methods, write_hdf5
from writers import flat, follow_advice, random_episodes

import offline_udrl as udrl
from offline_udrl.sources.load import prepare
from offline_udrl.sources.parsing.column_mapping import SPELLINGS

episode_lengths = st.lists(st.integers(2, 12), min_size=3, max_size=6, unique=True)


def assert_same_episodes(data, episodes):
    assert data.lengths.tolist() == [len(episode["rewards"]) for episode in episodes]
    assert data.complete.all()
    for name in ("observations", "actions", "rewards"):
        assert np.allclose(getattr(data, name).ravel(), flat(episodes)[name].ravel(), rtol=1e-12, atol=0)


def build_columns(episodes, names):
    """Return the columns of `episodes` that `names` maps to a file's own names."""
    lengths, columns = [len(episode["rewards"]) for episode in episodes], flat(episodes)
    columns["dones"] = columns["terminations"] | columns["truncations"]
    columns["ids"] = np.repeat(np.arange(len(lengths)) * 7919 % 101, lengths)
    columns["steps"], columns["zeros"] = np.concatenate(list(map(np.arange, lengths))), 0 * columns["ids"]
    return {name: columns[key] for key, name in names.items()}


CORE = {"observations": "obs", "actions": "actions", "rewards": "rewards"}
FLAGS = {"terminations": "terminateds", "truncations": "truncateds"}
NAMES = {
    "ids": CORE | {"ids": "episode"},
    "steps": CORE | {"steps": "t", "dones": "done"},
    "flags": CORE | FLAGS,
    "next observations": CORE | FLAGS | {"next_observations": "next_obs"},
    "RLlib": CORE | FLAGS | {"ids": "eps_id", "next_observations": "new_obs"},
    "LeRobot": {"observations": "observation.state", "actions": "action", "rewards": "next.reward"}
    | {"dones": "next.done", "ids": "episode_index", "steps": "frame_index", "zeros": "task_index"},
}


def to_frame(columns):
    return pd.DataFrame({name: column.tolist() for name, column in columns.items()})


def write_json_lines(path, columns):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in to_frame(columns).to_dict("records")))


SHARD_WRITERS = {
    ".parquet": lambda path, columns: to_frame(columns).to_parquet(path),
    ".csv": lambda path, columns: to_frame(columns).to_csv(path, index=False),
    ".jsonl": write_json_lines,
    ".npz": lambda path, columns: np.savez(path, **columns),
    ".h5": lambda path, columns: write_hdf5(path, **columns),
    ".pkl": lambda path, columns: Path(path).write_bytes(pickle.dumps(columns)),
}


@pytest.mark.parametrize("layout", NAMES)
@pytest.mark.parametrize("suffix", SHARD_WRITERS)
@settings(max_examples=5)
@given(episode_lengths, st.booleans(), st.sets(st.integers(1, 40), max_size=4), st.integers(0, 1000))
def test_episodes_sharded_at_random_rows_read_back_equal(layout, suffix, lengths, is_discrete, cuts, seed):
    episodes, directory = random_episodes(lengths, is_discrete, seed), Path(tempfile.mkdtemp(dir="."))
    columns, cuts = build_columns(episodes, NAMES[layout]), sorted(cut for cut in cuts if cut < sum(lengths))
    for index, rows in enumerate(np.split(np.arange(sum(lengths)), cuts)):
        shard = {name: column[rows] for name, column in columns.items()}
        SHARD_WRITERS[suffix](directory / f"part-{5 * index}{suffix}", shard)
    if layout == "flags" and not set(cuts) <= set(np.cumsum(lengths)):  # the files could be separate logs
        assert_same_episodes(follow_advice(directory, choice=1), episodes)
    else:
        assert_same_episodes(udrl.load_dataset(directory), episodes)


MISLEADING_NAMES = [name for spellings in SPELLINGS.values() for name in spellings.split() if "/" not in name]
MISLEADING_VALUES = {
    "ones": lambda rng, count: np.ones(count),
    "zeros": lambda rng, count: np.zeros(count),
    "flags": lambda rng, count: rng.random(count) < 0.5,
    "rare flags": lambda rng, count: rng.random(count) < 0.1,
    "frequent flags": lambda rng, count: rng.random(count) < 0.9,
    "row numbers": lambda rng, count: np.arange(count),
    "cycle": lambda rng, count: np.arange(count) % 5,
    "blocks": lambda rng, count: np.arange(count) // 7,
    "noise": lambda rng, count: rng.normal(size=count),
}


@pytest.mark.parametrize("layout", ["next observations", "RLlib", "LeRobot"])
@pytest.mark.parametrize("name", MISLEADING_NAMES)
@settings(max_examples=4)
@given(episode_lengths, st.integers(0, 1000))
def test_column_with_a_misleading_name_gives_the_same_episodes_or_a_refusal(layout, name, lengths, seed):
    episodes, rng = random_episodes(lengths, seed=seed), np.random.default_rng(seed)
    columns = build_columns(episodes, NAMES[layout])
    for create_values in MISLEADING_VALUES.values() if name not in columns else ():
        extended = columns | {name: create_values(rng, sum(lengths))}
        try:
            data = udrl.load_dataset(extended)
        except udrl.UserError:
            data = udrl.load_dataset(extended, columns={"ignore": name})
        assert_same_episodes(data, episodes)


def test_rllib_batches_with_compressed_observations_are_read():
    def pack(array):
        return base64.b64encode(pa.compress(pickle.dumps(array), "lz4", asbytes=True)).decode()

    columns = build_columns(episodes := random_episodes([4, 6, 5]), NAMES["RLlib"])
    batches = [{name: column[rows] for name, column in columns.items()} for rows in (slice(7), slice(7, None))]
    lines = [
        {name: pack(array) if "obs" in name else array.tolist() for name, array in batch.items()} for batch in batches
    ]
    Path("output.json").write_text("\n".join(map(json.dumps, lines)))
    assert_same_episodes(udrl.load_dataset("output.json"), episodes)


def test_lerobot_directory_is_read_by_its_ids():
    columns = build_columns(episodes := random_episodes([4, 6, 5]), NAMES["LeRobot"])
    columns["next.done"] |= np.roll(columns["next.done"], -1)
    for name in ("data/chunk-000", "meta"):
        Path("set", name).mkdir(parents=True)
    Path("set/meta/info.json").write_text("{}")
    to_frame(columns).to_parquet("set/data/chunk-000/file-000.parquet")
    assert_same_episodes(udrl.load_dataset("set"), episodes)


def test_robomimic_success_flags_end_no_episode():
    columns = {}
    for index, episode in enumerate(episodes := random_episodes([4, 6, 5])):
        step_count = len(episode["rewards"])
        demonstration = {"obs/arm": episode["observations"][:-1], "states": np.zeros((step_count, 7))}
        demonstration |= {
            "actions": episode["actions"],
            "rewards": episode["rewards"],
            "dones": np.arange(step_count) > 1,
        }
        columns |= {f"data/demo_{index}/{name}": column for name, column in demonstration.items()}
    assert_same_episodes(udrl.load_dataset(write_hdf5(**columns)), episodes)


def test_imitation_table_has_an_episode_in_each_row():
    episodes = random_episodes([4, 6, 5])
    names = {"observations": "obs", "actions": "acts", "rewards": "rews"}
    rows = [{name: episode[key].tolist() for key, name in names.items()} for episode in episodes]
    pd.DataFrame(rows).assign(terminal=True, infos="{}").to_feather("data.arrow")
    assert_same_episodes(udrl.load_dataset("data.arrow"), episodes)


@pytest.mark.parametrize("form", ["raw", "compact", "single task"])
def test_ogbench_episodes_time_out_and_keep_their_final_observation(form):
    episodes = random_episodes([10] * 3)
    observations = np.concatenate([episode["observations"] for episode in episodes])
    actions = np.concatenate([np.vstack([episode["actions"], np.ones(3)]) for episode in episodes])
    is_last = np.arange(33) % 11 == 10
    columns = {"observations": observations, "actions": actions, "terminals": is_last}
    if form == "compact":
        columns |= {"terminals": is_last | np.roll(is_last, -1), "valids": ~is_last}
    elif form == "single task":
        columns = build_columns(episodes, {key: key for key in (*CORE, "next_observations")} | {"dones": "terminals"})
        columns["masks"] = np.arange(30) % 10 < 6
    data = udrl.load_dataset(columns)
    assert (data.lengths.tolist(), data.endings.tolist()) == ([10] * 3, [1] * 3)
    assert np.array_equal(data.next_observations(np.arange(30)), flat(episodes)["next_observations"])


def fill_ring(column, capacity):
    """Return the ring buffer after the rows of `column` were written one by one."""
    ring = np.zeros((capacity, *column.shape[1:]), column.dtype)
    for index, row in enumerate(column):
        ring[index % capacity] = row
    return ring


@pytest.mark.parametrize(("capacity", "first_episode"), [(30, 0), (13, 2)])
def test_stable_baselines3_buffer_is_unrolled_without_importing_its_class(capacity, first_episode, monkeypatch):
    streams = [random_episodes([4, 6, 5, 5], seed=seed) for seed in (0, 1)]
    names = {key: key for key in (*CORE, "next_observations", "dones")} | {"truncations": "timeouts"}
    rings = [
        {name: fill_ring(column, capacity) for name, column in build_columns(lane, names).items()} for lane in streams
    ]
    module = types.ModuleType("stable_baselines3.common.buffers")
    module.ReplayBuffer = type("ReplayBuffer", (), {"__module__": module.__name__})
    buffer = module.ReplayBuffer()
    vars(buffer).update({name: np.stack([ring[name] for ring in rings], axis=1) for name in rings[0]})
    vars(buffer).update(
        pos=20 % capacity, full=capacity < 20, device=torch.device("cpu"), space=gym.spaces.Box(0, 1, seed=0)
    )
    with monkeypatch.context() as patch:
        for name in ("stable_baselines3", "stable_baselines3.common", module.__name__):
            patch.setitem(sys.modules, name, module)
        Path("replay_buffer.pkl").write_bytes(pickle.dumps(buffer, 5))
    data = udrl.load_dataset("replay_buffer.pkl")
    assert_same_episodes(data, streams[0][first_episode:] + streams[1][first_episode:])
    assert len(data) + sum(data.info.excluded_rows.values()) == 2 * capacity


@pytest.mark.parametrize(("capacity", "first_episode"), [(30, 0), (13, 2)])
def test_tianshou_buffer_is_unrolled(capacity, first_episode):
    episodes = random_episodes([4, 6, 5, 5])
    names = {
        "observations": "obs",
        "actions": "act",
        "rewards": "rew",
        "next_observations": "obs_next",
        "dones": "done",
    }
    columns = build_columns(episodes, names | {"terminations": "terminated", "truncations": "truncated"})
    path = write_hdf5(
        last_index=[19 % capacity], **{f"_meta/{name}": fill_ring(column, capacity) for name, column in columns.items()}
    )
    with h5py.File(path, "a") as file:
        file.attrs.update(maxsize=capacity, _size=min(20, capacity))
    assert_same_episodes(udrl.load_dataset(path), episodes[first_episode:])


def test_episodes_in_an_object_array_are_read():
    np.savez("set.npz", episodes=np.array(episodes := random_episodes([4, 6, 5]), dtype=object))
    assert_same_episodes(udrl.load_dataset("set.npz"), episodes)


def test_caption_counts_the_rows_and_the_episodes_that_are_left_out():
    episodes = [episode | {"observations": episode["observations"][:-1]} for episode in generate_episodes(episodes=12)]
    columns = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    data = udrl.load_dataset(columns | {"keep": np.arange(120) < 113}, env="Cue-v0", columns={"mask": "keep"})
    caption = str(run_methods(udrl.BC(), data=prepare(data), seeds=1)[1])
    assert "7 of its rows are padding" in caption and "1 of its 12 episodes (3 steps) are incomplete" in caption


CLEAN_CSV = "episode,obs_0,obs_1,action,reward\na,0.5,-1.25,1,-0.5\na,1.5,2.125,0,2\nb,-3.5,4,1,1e-3\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace("0.5,-1.25", '"0.5","-1.25"').replace("\n", ",\n"),
        "Run of 3 May, with actions\n\n" + CLEAN_CSV,
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "# logged by run.py\n" + CLEAN_CSV.replace("\nb,", "\n# second episode, same seed\nb,"),
        "# " + CLEAN_CSV,
        CLEAN_CSV.replace("reward\n", "reward\n,m,[m/s],-,\n"),
        CLEAN_CSV.replace("-", "\N{MINUS SIGN}"),
        CLEAN_CSV.replace("\na,", "\n#1,"),
        CLEAN_CSV.replace("\na,", "\n1.1,").replace("\nb,", "\n1.10,"),
        CLEAN_CSV.replace("a,0.5,", " a , 0.5 ,"),
    ],
    ids=[
        "decimal comma",
        "quotes",
        "title",
        "sep",
        "comments",
        "savetxt",
        "units",
        "minus sign",
        "hash in id",
        "numeric ids",
        "spaces",
    ],
)
def test_csv_as_people_save_it_reads_as_the_clean_file(text):
    Path("log.csv").write_text(text)
    data = udrl.load_dataset("log.csv")
    assert data.observations.tolist() == [[0.5, -1.25], [1.5, 2.125], [-3.5, 4]]
    assert (data.lengths.tolist(), data.rewards.tolist()) == ([2, 1], [-0.5, 2, 0.001])


def test_json_lines_may_have_numbered_columns_and_missing_values():
    steps = [{"obs_0": index, "obs_1": 0.5, "action": 1, "reward": 2.0, "episode": "a"} for index in range(3)]
    steps[-1] |= {"action": None, "reward": None}
    Path("log.jsonl").write_text("\n".join(map(json.dumps, steps)))
    data = udrl.load_dataset("log.jsonl")
    assert (data.observations.tolist(), data.final_observations.tolist()) == ([[0, 0.5], [1, 0.5]], [[2, 0.5]])


def test_csv_past_the_column_limit_is_refused_by_its_header():
    Path("wide.csv").write_text(",".join([f"obs_{index}" for index in range(17_000)]) + ",action\nnot read\n")
    with pytest.raises(udrl.UserError, match="17,000 columns, and the limit is 16,384"):
        udrl.load_dataset("wide.csv")
