"""The headline's command, its place in the figure, and the success of a commanded goal."""

import gymnasium as gym
import numpy as np
import pytest
from toys import IN_PROCESS, SMALL_TRAIN, run_methods

import offline_udrl as udrl
from offline_udrl.report import figures
from offline_udrl.report.style import use_paper_style
from offline_udrl.sources.load import prepare

pytestmark = pytest.mark.usefixtures("empty_figure_files")


class Bonus(gym.Env):
    """One step, which pays the action plus `weight` times the start state. With `flag`, starts above 0.5 succeed."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, weight=0, flag=False):
        self.weight, self.flag = weight, flag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.np_random.random(1, np.float32)
        return self.start, {}

    def step(self, action):
        info = {"success": self.start[0] > 0.5} if self.flag else {}
        return self.start, action + self.weight * float(self.start[0]), True, False, info


gym.register("Bonus-v0", Bonus, max_episode_steps=5)


def make_data(**env_kwargs):
    env, episodes = Bonus(**env_kwargs), []
    for seed in range(900):
        start, _ = env.reset(seed=seed)
        columns = {"observations": [start, start], "actions": [seed % 2], "rewards": [env.step(seed % 2)[1]]}
        episodes.append({name: np.array(values) for name, values in columns.items()} | {"terminated": True})
    return prepare(udrl.load_dataset(episodes, env="Bonus-v0", env_kwargs=env_kwargs, name="bonus"))


def get_starts(episodes):
    return np.array([Bonus().reset(seed=seed)[0][0] for seed in episodes["reset_seed"]])


def test_command_is_the_best_return_from_each_start_state():
    data, evaluation = make_data(weight=10), udrl.Eval(episodes=20, sweep=False)
    _, results = run_methods(udrl.UDRL(), data=data, seeds=1, evaluation=evaluation)
    starts = get_starts(results.episodes)
    assert results.episodes["commanded_return"].to_numpy() == pytest.approx(1 + 10 * starts, abs=0.25)
    assert "the start state explains much of the return" in results.latex

    def report_command(observation, desired_return):
        return int(abs(desired_return - 1 - 10 * observation[0]) < 0.25)

    scored = udrl.score(report_command, data, name="Outside", evaluation=evaluation, out="out").episodes
    assert scored[scored["method"] == "Outside"]["achieved_return"].to_numpy() == pytest.approx(1 + 10 * starts)

    agent = results.policy("udrl")
    agent.reset()
    agent.act(starts[:1])
    assert agent._episode[0][0, 0] == results.episodes["commanded_return"][0]


def test_command_is_constant_if_start_state_does_not_predict_return():
    _, results = run_methods(udrl.UDRL(), data=make_data(), seeds=1, evaluation=udrl.Eval(episodes=5, sweep=False))
    assert results.episodes["commanded_return"].tolist() == [1] * 5 and "start state" not in results.latex


def test_without_a_sweep_only_unconditioned_methods_are_drawn_as_levels():
    methods = udrl.BC(), udrl.UDRL(), udrl.GuardedUDRL()
    _, results = run_methods(*methods, seeds=1, evaluation=udrl.Eval(episodes=2, sweep=False))
    with use_paper_style():
        (axis,) = figures.plot_command_curves(results._results, udrl.Style()).axes
    assert [text.get_text() for text in axis.texts if text.get_text() != "best in data"] == ["BC"]
    (point,) = (line for line in axis.lines if line.get_marker() == "o")
    row = results.summary.set_index("method").loc["udrl"]
    assert point.get_xydata().tolist() == [[row["commanded_return"], row["mean_return"]]]
    assert sum(line.get_marker() == ">" for line in axis.lines) == 1  # guarded UDRL asks for the maximum


@pytest.mark.parametrize("flag", [True, False])
def test_success_at_a_continuous_goal_is_the_environments_flag_or_unknown(flag):
    evaluation = udrl.Eval(episodes=20, goal=[0.75])
    results = udrl.compare(
        make_data(flag=flag), udrl.GCSL(), seeds=1, train=SMALL_TRAIN, evaluation=evaluation, compute=IN_PROCESS
    )
    expected = (get_starts(results.episodes) > 0.5).mean() if flag else np.nan
    assert results.summary["success_rate"][0] == pytest.approx(expected, nan_ok=True)
