"""Neither units, offsets, bounds nor an outlier decide how well a policy learns."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import IN_PROCESS

import offline_udrl as udrl

pytestmark = pytest.mark.usefixtures("empty_figure_files")

LARGEST = float(np.finfo(np.float32).max)


class Track(gym.Env):
    """Repeat the first observation, less its offset. A perfect policy gets 20, and a blind one about 10."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, low=-1.0, high=1.0, offset=0.0):
        self.action_space, self.offset = gym.spaces.Box(low, high, (1,), np.float32), offset

    def show(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.array([self.offset + self.x, self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        reward = 1 - min(abs(float(action[0]) - self.x), 1)
        return self.show(), reward, False, False, {}


if "Track-v0" not in gym.registry:
    gym.register("Track-v0", Track, max_episode_steps=20)


@pytest.mark.parametrize(
    ("options", "outlier", "by_episode"),
    [
        ({"low": -1000.0, "high": 1000.0}, None, False),
        ({"low": -1.0, "high": 1e6}, None, False),
        ({"low": -LARGEST, "high": LARGEST}, None, False),
        ({"low": -np.inf, "high": np.inf}, ("actions", 77, 1e6), False),
        ({"offset": 1.7e9}, None, False),
        ({"offset": -1.7e12}, None, True),
        ({"offset": 1.7e9}, ("observations", 77, 0), False),
        ({}, ("observations", 77, 1e6), False),
        ({}, ("observations", slice(None, None, 30), -9999), True),
    ],
)
def test_bc_is_robust_to_bounds_offsets_and_outliers(options, outlier, by_episode):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 1))
    columns = {
        "observations": np.hstack([options.get("offset", 0) + x, rng.normal(size=x.shape)]),
        "actions": x.copy(),
        "rewards": np.ones(4000),
        "timeouts": np.arange(4000) % 20 == 19,
    }
    if outlier:
        columns[outlier[0]][outlier[1], 0] = outlier[2]
    episodes = [{key: column[start : start + 20] for key, column in columns.items()} for start in range(0, 4000, 20)]
    data = udrl.load_dataset(episodes if by_episode else columns, env="Track-v0", env_kwargs=options)
    results = udrl.compare(data, udrl.BC(), seeds=1, train=udrl.Train(updates=600, hidden=(32, 32)), compute=IN_PROCESS)
    assert results.summary["mean_return"][0] > 19.5


@given(st.integers(2, 3000), st.floats(-1e3, 1e3), st.floats(1, 1e3))
def test_ordinary_data_stays_float32_with_exact_statistics(count, centre, scale):
    rng = np.random.default_rng(count)
    rows = np.column_stack(
        [rng.normal(centre, 10 * scale, count), rng.random(count) < 0.002, 1 + 1e-16 * rng.normal(size=count)]
    )
    data = udrl.load_dataset({"obs": rows, "act": np.zeros(count), "rew": np.zeros(count), "done": np.ones(count)})
    assert data.observations.dtype == np.float32 and data.spread.span[2] == 0
    assert data.spread.mean == pytest.approx(rows.mean(axis=0), abs=1e-3)
    assert data.spread.deviation == pytest.approx(rows.std(axis=0), abs=1e-3)
