"""Data is tested against its environment: a misreading is corrected or refused, and sound data passes."""

import functools
import time

import gymnasium as gym
import numpy as np
import pytest
from toys import run_methods
from writers import flat, follow_advice, minari, play_episodes

import offline_udrl as udrl
from offline_udrl.sources.load import prepare

SETTABLE = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "Hopper-v5", "Reacher-v5", "Taxi-v4"]


class Gusty(gym.Env):
    """A user's own environment, with noise, a state under a name of its own, and actions that are not in [-1, 1]."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(0, 20, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position = 0.9 * self.position + (action - 10) / 20 + self.np_random.normal(0, 0.02, 2)
        return self.position.astype(np.float32), -float(np.abs(self.position).sum()), False, False, {}


gym.register("Gusty-v0", Gusty, max_episode_steps=40)


@functools.cache
def get_episodes(env, **kwargs):
    return play_episodes(env, 12, max_episode_steps=40, **kwargs)


def get_columns(env, **kwargs):
    return {key: item for key, item in flat(get_episodes(env, **kwargs)).items() if key != "next_observations"}


def load_and_check(source, **options):
    return prepare(udrl.load_dataset(source, **options))


def prepare_columns(columns, env, **options):
    return prepare(udrl.load_dataset(columns, env=env, time_limit=40, **options))


@pytest.mark.parametrize(
    "env", [*SETTABLE, "FrozenLake-v1", "LunarLander-v3", "Gusty-v0", "D4RLWalker2d-v0", "Ant-v5", "Swimmer-v5"]
)
def test_sound_data_passes_unchanged(env):
    data = prepare_columns(columns := get_columns(env), env)
    assert data.info.caveats == () and data.complete.all()
    assert np.array_equal(data.actions.ravel(), columns["actions"].ravel())


@pytest.mark.parametrize("rewards_lag", [False, True])
@pytest.mark.parametrize("env", [*SETTABLE, "Gusty-v0"])
def test_lag_with_no_placeholder_is_found_by_stepping(env, rewards_lag):
    columns, episodes = get_columns(env), get_episodes(env)
    lagging = {key: np.roll(columns[key], 1, 0) for key in ("actions", "rewards")[: 1 + rewards_lag]}
    data = prepare_columns(columns | lagging, env)
    assert np.array_equal(data.actions.ravel(), np.concatenate([item["actions"][:-1] for item in episodes]).ravel())
    assert data.rewards[1:4].tolist() == episodes[0]["rewards"][1:4].tolist() and "led to it" in data.info.caveats[0]


def test_user_who_says_that_nothing_lags_is_not_overruled():
    columns = get_columns("CartPole-v1")
    with pytest.raises(udrl.UserError, match="does not fit"):
        prepare_columns(columns | {"actions": np.roll(columns["actions"], 1)}, "CartPole-v1", rows="steps")


@pytest.mark.parametrize("env", ["Pendulum-v1", "Gusty-v0", "Pusher-v5"])
def test_actions_stored_in_units_are_rescaled(env):
    columns, space = get_columns(env), gym.make(env).action_space
    data = prepare_columns(
        columns | {"actions": 2 * (columns["actions"] - space.low) / (space.high - space.low) - 1}, env
    )
    assert np.allclose(data.actions, columns["actions"], atol=1e-5) and "rescaled" in data.info.caveats[0]


def test_small_actions_in_real_units_stay():
    columns = flat(play_episodes("Pendulum-v1", 6, lambda space: space.sample() / 2))
    assert np.array_equal(prepare(udrl.load_dataset(columns, env="Pendulum-v1")).actions, columns["actions"])


class Opaque(Gusty):
    """Its observation is no part of its state, so the state cannot be set."""

    def reset(self, **arguments):
        return 3 * super().reset(**arguments)[0], {}

    def step(self, action):
        observation, *rest = super().step(action)
        return 3 * observation, *rest


gym.register("Opaque-v0", Opaque, max_episode_steps=40)


def test_units_that_cannot_be_tested_are_asked_for():
    columns = get_columns("Opaque-v0")
    stored = columns | {"actions": columns["actions"] / 10 - 1}
    with pytest.raises(udrl.UserError, match=r"dataset\.unit_actions=true"):
        prepare_columns(stored, "Opaque-v0")
    assert np.allclose(prepare_columns(stored, "Opaque-v0", unit_actions=True).actions, columns["actions"], atol=1e-5)
    assert np.allclose(prepare_columns(stored, "Opaque-v0", unit_actions=False).actions, stored["actions"])


@pytest.mark.parametrize("env", [*SETTABLE[:-1], "LunarLander-v3"])
def test_normalised_observations_are_refused(env):
    observations = (columns := get_columns(env))["observations"]
    with pytest.raises(udrl.UserError, match="normaliser"):
        prepare_columns(
            columns | {"observations": (observations - observations.mean(0)) / (observations.std(0) + 1e-8)}, env
        )


@pytest.mark.parametrize("env", [*SETTABLE, "LunarLander-v3", "FrozenLake-v1", "Gusty-v0"])
def test_shuffled_rows_are_refused(env):
    columns = get_columns(env)
    order = np.random.default_rng(0).permutation(len(columns["rewards"]))
    with pytest.raises(udrl.UserError, match="does not fit"):
        prepare_columns({key: item[order] for key, item in columns.items()}, env, ends="flags")


def test_rewards_on_another_scale_are_refused():
    columns = get_columns("Pendulum-v1")
    with pytest.raises(udrl.UserError, match="its rewards differ"):
        prepare_columns(columns | {"rewards": columns["rewards"] / 10}, "Pendulum-v1")


@pytest.mark.parametrize(("made", "scored"), [("D4RLHopper-v0", "Hopper-v4"), ("HalfCheetah-v4", "D4RLHalfCheetah-v0")])
def test_sibling_that_fits_far_better_is_named_and_the_user_may_insist(made, scored):
    with pytest.raises(udrl.UserError, match=f"Set dataset.env={made}"):
        prepare_columns(get_columns(made), scored)
    _, results = run_methods(udrl.BC(), data=prepare_columns(get_columns(made), scored, other_dynamics=True), seeds=1)
    assert "scored in other dynamics" in str(results)


def test_small_residual_is_scored_and_stated_with_the_packages_that_the_data_asks_for():
    episodes, env = get_episodes("Pendulum-v1", g=9.0), gym.make("Pendulum-v1", max_episode_steps=40)
    metadata = {"env_spec": env.spec.to_json(), "requirements": ["gymnasium==0.29.1", "numpy"]}
    path = minari("set", episodes, "hdf5", env.observation_space, env.action_space, **metadata)
    (caveat,) = prepare(udrl.load_dataset(path)).info.caveats
    assert "differ from the environment's by 0.00" in caveat and "gymnasium==0.29.1" in caveat and "numpy" not in caveat


def test_running_normaliser_in_a_minari_spec_is_refused():
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=40))
    metadata = {"env_spec": env.spec.to_json()}
    path = minari("set", get_episodes("Pendulum-v1"), "hdf5", env.observation_space, env.action_space, **metadata)
    assert "running statistics" in udrl.inspect(path)["env_check"]


def test_pieces_of_a_ring_buffer_are_not_ranked():
    episodes = play_episodes("Pendulum-v1", 12, max_episode_steps=40)
    columns = flat(episodes)
    columns["dones"] = columns.pop("terminations") | columns.pop("truncations")
    ring = {key: np.concatenate([item[390:466], item[76:390]]) for key, item in columns.items() if "next" not in key}
    data = follow_advice(ring, load=prepare_columns, env="Pendulum-v1")
    assert np.allclose(data.returns[data.complete], [episodes[i]["rewards"].sum() for i in (10, *range(2, 9))])


@pytest.mark.parametrize(
    ("space", "stored", "discrete"),
    [
        (gym.spaces.Discrete(3), np.array([0.0, 2, 1]), True),
        (gym.spaces.Discrete(3), np.eye(3), True),
        (gym.spaces.Box(0, 1e5, (1,)), np.array([0, 90_000, 7]), False),
        (gym.spaces.MultiBinary(2), np.array([[0, 1], [1, 1], [0, 0]], np.int8), True),
        (gym.spaces.Tuple([gym.spaces.Discrete(2)] * 2), np.array([[0, 1], [1, 1], [0, 0]]), True),
    ],
)
def test_environment_decides_what_an_action_is(space, stored, discrete):
    gym.register("Takes-v0", lambda: Takes(space), max_episode_steps=3)
    columns = {"observations": np.ones((3, 1)), "actions": stored, "rewards": np.ones(3), "timeouts": [0, 0, 1]}
    data = prepare(udrl.load_dataset(columns, env="Takes-v0"))
    failures, results = run_methods(udrl.BC(), data=data, seeds=1)
    del gym.registry["Takes-v0"]
    assert (data.info.actions.discrete, failures, results.summary["mean_return"][0]) == (discrete, [], 3)


class Takes(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(self.action_space.contains(action)), False, False, {}


def test_too_many_choices_are_refused_however_they_are_stored():
    gym.register("Many-v0", lambda: Takes(gym.spaces.Discrete(100_000)), max_episode_steps=3)
    columns = {"observations": np.ones((3, 1)), "actions": [0.0, 5, 99_999], "rewards": np.ones(3), "done": [0, 0, 1]}
    with pytest.raises(udrl.UserError, match="the limit is 4,096"):
        prepare(udrl.load_dataset(columns, env="Many-v0"))


class Picks(gym.Env):
    """Each of four items may be taken once."""

    action_space = gym.spaces.Discrete(4)
    observation_space = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(4))

    def reset(self, *, seed=None, options=None):
        self.free = np.ones(4, np.int8)
        return {"action_mask": self.free.copy()}, {}

    def step(self, action):
        assert self.free[action]
        self.free[action] = 0
        return {"action_mask": self.free.copy()}, 1.0, not self.free.any(), False, {}


def test_policy_keeps_to_an_action_mask():
    gym.register("Picks-v0", Picks, max_episode_steps=4)
    episode = {
        "observations": {"action_mask": np.triu(np.ones((4, 4), int))},
        "actions": np.arange(4),
        "rewards": np.ones(4),
        "terminated": True,
    }
    data = prepare(udrl.load_dataset([episode] * 3, env="Picks-v0"))
    failures, results = run_methods(
        udrl.BC(), data=data, train=udrl.Train(updates=1), evaluation=udrl.Eval(greedy=False)
    )
    assert (failures, results.summary["mean_return"][0]) == ([], 4)


def test_data_with_no_rewards_trains_bc_and_nothing_that_needs_them():
    columns = {key: item for key, item in get_columns("CartPole-v1").items() if key != "rewards"}
    failures, results = run_methods(
        udrl.BC(), udrl.RWR(), udrl.UDRL(), udrl.IQL(), data=prepare_columns(columns, "CartPole-v1"), seeds=1
    )
    assert len(failures) == 3 and all("needs rewards" in item.reason for item in failures)
    assert results.summary["mean_return"][0] > 5 and "| arrays | – | – |" in str(results)


def test_first_action_that_really_is_zero_is_no_placeholder():
    env, episodes = gym.make("MountainCarContinuous-v0"), []
    for seed in range(6):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and steps[-1][2]):
            observation, reward, terminated, *_ = env.step(action := np.sign(observations[-1][1:]))
            observations.append(observation)
            steps.append((action, reward, terminated))
        episodes.append(
            {
                "obs": observations,
                **dict(zip(("act", "rew", "terminated"), map(list, zip(*steps, strict=True)), strict=True)),
            }
        )
    data = prepare(udrl.load_dataset(episodes, env="MountainCarContinuous-v0"))
    assert not data.info.caveats and np.array_equal(data.actions, np.sign(data.observations[:, 1:]))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "LunarLander-v3"])
def test_flags_that_come_a_row_late_are_moved_or_the_setting_is_named(env):
    columns = get_columns(env)
    columns["dones"] = np.append(False, (columns.pop("terminations") | columns.pop("truncations"))[:-1])
    data = follow_advice(columns, load=prepare_columns, env=env)
    assert data.lengths.tolist() == [len(item["rewards"]) for item in get_episodes(env)]


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1"])
def test_penalty_that_was_added_for_failing_is_refused(env):
    columns = get_columns(env)
    with pytest.raises(udrl.UserError, match="logs a reward of -100"):
        prepare_columns(columns | {"rewards": np.where(columns["terminations"], -100, columns["rewards"])}, env)


@pytest.mark.parametrize("env", ["Hopper-v5", "LunarLander-v3"])
def test_logs_that_were_joined_midway_are_split_at_the_seam(env):
    episodes = play_episodes(env, 9)
    cut = {key: item[: len(episodes[3]["rewards"]) - 3] for key, item in flat(episodes[3:4]).items()}
    parts = [flat(episodes[:3]), cut, flat(episodes[4:])]
    joined = {key: np.concatenate([part[key] for part in parts]) for key in episodes[0]}
    data = follow_advice(joined, load=load_and_check, env=env)
    assert np.allclose(data.returns[data.complete], [item["rewards"].sum() for item in episodes[:3] + episodes[4:]])


def test_log_with_few_decimals_passes_and_categories_may_be_plain_columns():
    columns = get_columns("MountainCar-v0")
    assert not prepare_columns(
        columns | {"observations": columns["observations"].round(4)}, "MountainCar-v0"
    ).info.caveats
    data = prepare_columns(columns := get_columns("Blackjack-v1"), "Blackjack-v1")
    space = gym.make("Blackjack-v1").observation_space
    assert np.array_equal(
        data.observations, [gym.spaces.flatten(space, tuple(item)) for item in columns["observations"]]
    )


def test_relabelled_tuples_are_of_the_corrected_rows():
    columns = get_columns("Pendulum-v1")
    tuples = udrl.relabel(
        udrl.load_dataset(columns | {"actions": columns["actions"] / 2}, env="Pendulum-v1", time_limit=40)
    )
    assert np.allclose(tuples.action, columns["actions"])


def test_normaliser_shows_in_the_first_observations_where_steps_cannot_be_repeated():
    columns = flat(play_episodes("Opaque-v0", 40))
    observations = columns["observations"]
    del columns["next_observations"]
    with pytest.raises(udrl.UserError, match="normaliser"):
        prepare_columns(
            columns | {"observations": (observations - observations.mean(0)) / observations.std(0)}, "Opaque-v0"
        )


def test_rewards_of_steps_whose_speeds_are_clipped_are_not_held_against_the_data():
    columns = flat(play_episodes("Walker2d-v5", 150, lambda space: np.sign(space.sample())))
    assert not prepare(udrl.load_dataset(columns, env="Walker2d-v5")).info.caveats


class Slow(Gusty):
    """Each step advances the clocks of `time` by 25 ms, without the wait."""

    elapsed = 0.0

    def step(self, action):
        Slow.elapsed += 0.025
        return super().step(action)


gym.register("Slow-v0", Slow, max_episode_steps=40)


def test_verdict_is_the_same_on_a_fast_and_a_slow_simulator(monkeypatch):
    for name in ("perf_counter", "monotonic", "time"):
        monkeypatch.setattr(time, name, lambda clock=getattr(time, name): clock() + Slow.elapsed)  # noqa: B008
    columns = get_columns("Gusty-v0")
    assert prepare_columns(columns, "Slow-v0").info.checks == prepare_columns(columns, "Gusty-v0").info.checks
    assert Slow.elapsed > 10
    for env in ("Gusty-v0", "Slow-v0"):
        with pytest.raises(udrl.UserError, match="its rewards differ"):
            prepare_columns(columns | {"rewards": 10 * columns["rewards"]}, env)


def test_caption_names_the_parts_that_were_not_checked():
    data = prepare_columns(get_columns("Opaque-v0"), "Opaque-v0")
    assert (data.info.checks["steps"], udrl.inspect(data)["env_check"]) == ("not checked", "fits where checked")
    assert "not checked against the environment: its steps, rewards" in str(
        run_methods(udrl.BC(), data=data, seeds=1)[1]
    )
    assert set(prepare_columns(get_columns("CartPole-v1"), "CartPole-v1").info.checks.values()) == {"passed"}


def test_clipped_rewards_are_refused_where_the_state_cannot_be_set():
    columns = flat(play_episodes("LunarLander-v3", 6))
    assert load_and_check(columns, env="LunarLander-v3").info.checks["reward range"] == "passed"
    with pytest.raises(udrl.UserError, match="as if clipped"):
        load_and_check(columns | {"rewards": columns["rewards"].clip(-1, 1)}, env="LunarLander-v3")


@pytest.mark.parametrize("factor", [0.01, 10])
def test_scaled_rewards_are_refused_where_the_state_cannot_be_set(factor):
    columns = get_columns("LunarLander-v3")
    with pytest.raises(udrl.UserError, match="rewards of its first steps"):
        prepare_columns(columns | {"rewards": factor * columns["rewards"]}, "LunarLander-v3")


def test_unflagged_end_at_which_the_environment_goes_on_is_cut():
    episodes = [
        {name: episode[name] for name in ("observations", "actions", "rewards")}
        for episode in play_episodes("CartPole-v1", 6)
    ]
    episodes[-1] = {name: column[:6] for name, column in episodes[-1].items()}
    assert load_and_check(episodes, env="CartPole-v1").endings.tolist() == [0] * 5 + [2]


def test_vector_log_of_few_states_is_read():
    streams = [flat(play_episodes("FrozenLake-v1", count)) for count in (20, 30)]
    columns = {name: np.stack([stream[name][:100] for stream in streams], 1).ravel() for name in streams[0]}
    data = udrl.load_dataset(columns | {"env_id": np.arange(200) % 2}, env="FrozenLake-v1")
    assert data.complete.sum() == columns["terminations"].sum()


def test_smaller_action_set_is_stated_where_the_state_cannot_be_set():
    data = load_and_check(
        flat(play_episodes("LunarLander-v3", 6, lambda space: space.sample() % 3)), env="LunarLander-v3"
    )
    assert "only the first 3 of 4 actions" in data.info.caveats[0]


def test_sticky_actions_are_stated_and_split_no_episode():
    gym.register("Sticky-v0", lambda: gym.wrappers.StickyAction(gym.envs.classic_control.CartPoleEnv(), 0.25))
    episodes = play_episodes("Sticky-v0", 40)
    data = load_and_check(
        [episode | {"observations": episode["observations"][:-1]} for episode in episodes], env="CartPole-v1"
    )
    assert len(data.lengths) == 40 and data.complete.all() and "sticky actions" in data.info.caveats[0]


def test_successes_of_equal_length_do_not_become_the_time_limit():
    actions = iter([1, 1, 2, 1, 2, 2] * 4)
    columns = flat(play_episodes("FrozenLake-v1", 4, lambda _: next(actions), is_slippery=False))
    columns["dones"] = columns.pop("terminations") | columns.pop("truncations")
    tiled = {name: np.tile(column, 2) for name, column in columns.items()}
    data = load_and_check(tiled, env="FrozenLake-v1", env_kwargs={"is_slippery": False})
    assert (data.info.env.time_limit, data.endings.tolist()) == (100, [0] * 8)


@pytest.mark.parametrize("env", ["Pendulum-v1", "LunarLander-v3"])
def test_timeouts_that_pass_for_terminals_are_refused(env):
    columns = get_columns(env)
    columns["dones"] = columns.pop("terminations") | columns.pop("truncations")
    data = follow_advice(columns, load=load_and_check, env=env)
    assert (data.info.env.time_limit, data.endings.tolist()) == (40, [1] * 12)


@pytest.mark.parametrize("layout", ["column", "info", "steps"])
def test_action_mask_beside_the_observations_restricts_the_policy(layout):
    taxi, rng, steps = gym.make("Taxi-v4"), np.random.default_rng(0), []
    for seed in range(3):
        (observation, info), has_ended = taxi.reset(seed=seed), False
        while not has_ended:
            step = {"obs": observation, "action": rng.choice(np.flatnonzero(info["action_mask"])), "info": info}
            observation, reward, terminated, truncated, info = taxi.step(step["action"])
            steps.append(step | {"reward": reward, "terminated": terminated, "truncated": truncated})
            has_ended = terminated or truncated
    columns = {name: [step[name] for step in steps] for name in steps[0]}
    masks = np.array([info["action_mask"] for info in columns["info"]])
    source = {"column": columns | {"info": masks[:, 0], "action_mask": masks}, "info": columns, "steps": steps}[layout]
    data = load_and_check(source, env="Taxi-v4")
    results = run_methods(udrl.BC(), data=data, seeds=1, train=udrl.Train(updates=1, hidden=(8,)))[1]
    assert results.episodes["achieved_return"].min() >= -200  # a masked pick-up or drop-off would cost 10
    policy = results.policy("bc")
    for state, mask in zip(columns["obs"][::20], masks[::20], strict=True):
        assert mask[policy.act({"observation": state, "action_mask": mask})]
    with pytest.raises(udrl.UserError, match="does not allow all of the logged actions"):
        udrl.load_dataset(columns | {"info": {"action_mask": np.roll(masks, 1, axis=0)}})
