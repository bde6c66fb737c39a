"""Images, from each kind of file to the stacks of frames that an encoder is given."""

import gc
import pickle
import tracemalloc
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from toys import generate_image_episodes, get_cli_error, run_cli, write_hdf5

import offline_udrl as udrl
from offline_udrl.data.images import Image
from offline_udrl.sources.load import prepare


def pixels(data, rows=slice(None), of="observations"):
    """Of the last image, with its channels last."""
    return data.frames[-1][getattr(data, of)[rows, -1].astype(int)].transpose(0, 2, 3, 1)


def flat(episodes):
    columns = {key: np.concatenate([item[key] for item in episodes]) for key in episodes[0]}
    pairs = {"observations": slice(None, -1), "next_observations": slice(1, None)}
    return columns | {key: np.concatenate([item["observations"][at] for item in episodes]) for key, at in pairs.items()}


@pytest.mark.parametrize("layout", ["episodes", "hdf5", "npz", "channels first", "lanes", "lengths"])
def test_each_layout_gives_the_logged_pixels(layout):
    episodes = generate_image_episodes(episodes=6)
    source = columns = flat(episodes)
    expected = columns["observations"]
    if layout == "episodes":
        source = episodes
    elif layout == "hdf5":
        source = write_hdf5(**columns)
    elif layout == "npz":
        np.savez_compressed(source := "log.npz", **columns)
    elif layout == "channels first":
        source = {key: item.transpose(0, 3, 1, 2) if item.ndim == 4 else item for key, item in columns.items()}
    elif layout == "lanes":
        source = {key: item.reshape(6, 10, *item.shape[1:]).swapaxes(0, 1) for key, item in columns.items()}
    else:
        source = columns | {"lengths": np.full(6, 10)}
    data = prepare(udrl.load_dataset(source, env="Flash-v0"))
    assert data.lengths.tolist() == [10] * 6 and np.array_equal(pixels(data), expected)
    finals = np.array([item["observations"][-1] for item in episodes])
    unlike_a_start = (finals != expected[0]).any(axis=(1, 2, 3))
    assert unlike_a_start.any() and np.array_equal(
        pixels(data, unlike_a_start, "final_observations"), finals[unlike_a_start]
    )
    assert len(data.frames[0]) == 1 + len(
        np.unique(np.concatenate([item["observations"] for item in episodes]), axis=0)
    )


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [True, False], ids=["jpeg", "raw"])
def test_minari_s_own_files_are_read_as_minari_reads_them_and_as_a_rollout_sees_them(storage, jpeg, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").resolve()))
    (episode,) = generate_image_episodes(episodes=1, beside=True)
    logged = episode["observations"]
    live = [{key: item[step] for key, item in logged.items()} for step in range(11)]
    ends = {"terminations": np.zeros(10, bool), "truncations": episode["timeouts"]}
    buffer = EpisodeBuffer(observations=logged, actions=episode["actions"], rewards=episode["rewards"], **ends)
    with pytest.warns(UserWarning):
        stored = minari.create_dataset_from_buffers(
            "flash-v0", [buffer], gym.make("Flash-v0", beside=True), data_format=storage, jpeg_encoding=jpeg
        )
    data, theirs = udrl.load_dataset("sets/flash-v0"), stored[0].observations
    assert np.array_equal(pixels(data), theirs["picture"][:-1]) and np.array_equal(data.vectors, theirs["flip"][:-1])
    assert np.array_equal(theirs["picture"][0], live[0]["picture"]) != jpeg
    observations = prepare(data).info.layout.flatten_with_pixels(live[:-1])
    assert np.array_equal(observations[:, 1:].reshape(-1, 3, 36, 40).transpose(0, 2, 3, 1), pixels(data))


def test_large_image_is_shrunk_by_averaging():
    images = np.random.default_rng(0).integers(256, size=(2, 168, 252, 3), dtype=np.uint8)
    means = images.reshape(2, 84, 2, 84, 3, 3).mean(axis=(2, 4)).transpose(0, 3, 1, 2)
    assert np.abs(Image((), images.shape[1:]).frames(images) - means).max() <= 1


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 4))
def test_stack_is_an_episode_s_latest_frames(lengths, count):
    rng = np.random.default_rng(0)
    pictures = [rng.integers(256, size=(n + 1, 32, 32), dtype=np.uint8) for n in lengths]
    ends = [{"actions": np.zeros(n, int), "rewards": np.ones(n), "terminated": True} for n in lengths]
    data = udrl.load_dataset([end | {"observations": item} for item, end in zip(pictures, ends, strict=True)])
    stacked, rows = data.with_history(count), np.arange(len(data))
    for ahead, numbers in enumerate((stacked.observations, stacked.next_observations(rows))):
        expected = [
            [values[max(0, t + ahead - back)] for back in reversed(range(count))]
            for values in pictures
            for t in range(len(values) - 1)
        ]
        assert np.array_equal(data.frames[0][numbers.astype(int), 0], expected)


def test_mixing_and_dropping_keep_each_step_s_pixels():
    episodes = generate_image_episodes(episodes=10)
    write_hdf5("a.hdf5", **flat(episodes[:5])), write_hdf5("b.hdf5", **flat(episodes[5:]))
    data = udrl.load_dataset("a.hdf5", env="Flash-v0", mix=["b.hdf5"], drop_best=0.1)
    del episodes[np.argmax([item["rewards"].sum() for item in episodes])]
    assert np.array_equal(pixels(data), flat(episodes)["observations"])


def test_frames_pass_through_little_memory_and_go_to_workers_by_name(monkeypatch):
    monkeypatch.setattr("offline_udrl.sources.frames.CHUNK_BYTES", 2**20)
    rng, steps = np.random.default_rng(0), 6000
    write_hdf5(actions=np.zeros(steps, int), rewards=np.ones(steps), terminals=np.arange(steps) % 100 == 99)
    with h5py.File("data.hdf5", "a") as file:
        file["observations"] = rng.integers(256, size=(steps, 84, 84), dtype=np.uint8)
    tracemalloc.start()
    data = udrl.load_dataset("data.hdf5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.frames[0].nbytes / 5
    sent = pickle.dumps(data)
    assert len(sent) < 10**6 and np.array_equal(pickle.loads(sent).frames[0], data.frames[0])


def test_frames_of_arrays_leave_no_file_behind():
    stale = Path("cache/offline_udrl/frames")
    stale.mkdir(parents=True), (stale / "killed.npy").touch(), (stale / "killed.lease").touch()
    data = udrl.load_dataset(generate_image_episodes(episodes=2))
    gc.collect()
    assert len(list(stale.glob("*.npy"))) == 1 and not (stale / "killed.npy").exists() and pixels(data).any()
    del data
    gc.collect()
    assert not list(stale.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x[:, ::-1], "upside down"),
        (lambda x: x[..., ::-1], "colours in reverse"),
        (lambda x: 255 - x, "does not look like"),
        (lambda x: x[..., 0], "but Flash-v0 gives the image"),
        (lambda x: x.astype(np.float32), "Store it as uint8"),
    ],
)
def test_images_that_the_environment_would_not_give_are_refused(change, cause):
    episodes = [item | {"observations": change(item["observations"])} for item in generate_image_episodes(episodes=6)]
    with pytest.raises(udrl.UserError, match=cause):
        prepare(udrl.load_dataset(episodes, env="Flash-v0"))


@pytest.mark.parametrize(
    ("shape", "layout", "limit"), [((20_000,), "f4", "16,384"), ((4000, 4000, 3), "u1", "8,388,608")]
)
def test_observation_past_the_limit_is_refused_before_it_is_read(shape, layout, limit):
    write_hdf5(actions=np.zeros(10**5, int), rewards=np.ones(10**5))
    with h5py.File("data.hdf5", "a") as file:
        file.create_dataset("observations", (10**5, *shape), layout, chunks=(1, *shape))
    assert f"the limit is {limit}" in get_cli_error("inspect", "dataset.source=data.hdf5")


def test_collected_pixels_are_those_of_the_same_episodes():
    for name, more in (("states", []), ("pixels", ["collect.pixels=40"])):
        run_cli("collect", "collect.episodes=2", "collect.time_limit=12", f"collect.id=a/{name}-v0", *more)
    states, data = udrl.load_dataset("a/states-v0"), udrl.load_dataset("a/pixels-v0")
    assert np.array_equal(states.actions, data.actions) and data.info.layout.width == 0
    assert np.array_equal(
        pixels(data, slice(12)), minari.MinariDataset("datasets/a/pixels-v0/data")[0].observations[:-1]
    )
    report = udrl.inspect(data, replay=2)
    assert report["env_check_parts"]["start states"] == "passed" and report["replay"]["observation_error"] == 0
    assert report["images"] == {"observation": [3, 40, 40]}
