"""The online loop: it learns, resumes, and keeps what it collected."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    SMALL_OVERRIDES,
    generate_dataset,
    get_cli_error,
    has_same_weights,
    make_dataset_with_returns,
    run_cli,
    write_dataset_file,
)

import offline_udrl as udrl
from offline_udrl.data.spaces import Actions
from offline_udrl.online import buffer
from offline_udrl.online.exploration import StickyExploration
from offline_udrl.online.loop import Loop
from offline_udrl.sources.collection.collect import Noisy

SHORT = udrl.Online(env="toys:Cue-v0", steps=3000, warmup=20, buffer=60, best=10, episodes=20, updates=40)
SMALL = udrl.Train(hidden=(16,), gaussian=True, learning_rate=1e-2, batch_size=64, updates=200)


def train_short_run(method=None, *, data=None, out="out", compute=IN_PROCESS, **changes):
    settings = dataclasses.replace(SHORT, **changes)
    return udrl.train_online(
        settings, method or udrl.UDRL(), data=data, train=SMALL, evaluation=SMALL_EVAL, compute=compute, out=out
    )


def test_buffer_drops_worst_episodes_and_samples_commands_from_the_best():
    data = make_dataset_with_returns([4, 1, 9, 3, 7], [2, 1, 3, 1, 7])
    selected = buffer.select_episodes(data, 3, best=True)
    assert selected.returns == pytest.approx([4, 9, 7]) and len(selected) == 12
    assert buffer.select_episodes(data, 2, best=False).returns == pytest.approx([3, 7])
    assert buffer.select_episodes(data, 3, best=True, forget=1).returns == pytest.approx([9, 3, 7])
    returns, horizon = buffer.sample_exploratory_commands(selected, 2, 500, np.random.default_rng(0))
    assert (returns.min(), returns.max(), horizon) == pytest.approx((8, 9, 5), abs=0.02)


def test_sticky_exploration_repeats_a_draw_after_a_geometric_wait():
    space = Actions((1,), (-1.0,), (1.0,))
    actor, rngs = StickyExploration(Noisy(None, space), 0.1), [np.random.default_rng(seed) for seed in range(2000)]
    actions = np.array([actor.act_all([], None, None, rngs) for _ in range(12)])[..., 0]
    repeats = actions[1:] == actions[:-1]
    assert (repeats[1:] >= repeats[:-1]).all()
    assert repeats.mean(axis=1) == pytest.approx(1 - 0.9 ** np.arange(1, 12), abs=0.03)


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("delayed", [True, False])
@pytest.mark.usefixtures("empty_figure_files")
def test_online_udrl_learns(discrete, delayed):
    results = train_short_run(env_kwargs={"discrete": discrete}, delayed_reward=delayed)
    assert results.summary["mean_return"][0] == 10
    assert results.learning["collected_return"].iloc[-1] > 8


@pytest.mark.usefixtures("empty_figure_files")
def test_iterated_gcsl_reaches_its_goals():
    assert train_short_run(udrl.GCSL(), env="toys:Walk-v0", steps=1500).summary["success_rate"][0] == 1


@pytest.mark.usefixtures("empty_figure_files")
def test_online_run_resumes_exactly_and_saves_its_replay(monkeypatch):
    uninterrupted, iterate = train_short_run(save_replay=True, steps=1000, out="whole"), Loop.iterate

    def iterate_until_interrupt(loop):
        if len(loop.log) == 2:
            raise KeyboardInterrupt
        iterate(loop)

    eager = udrl.Compute(workers=1, checkpoint_seconds=1e-6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "iterate", iterate_until_interrupt)
        train_short_run(save_replay=True, steps=1000, compute=eager)
    calls = []
    monkeypatch.setattr(Loop, "iterate", lambda loop: calls.append(iterate(loop)))
    resumed = train_short_run(save_replay=True, steps=1000)
    assert len(calls) == 2
    pd.testing.assert_frame_equal(uninterrupted.learning, resumed.learning)
    assert has_same_weights(*(results.policy("udrl").policy for results in (uninterrupted, resumed)))
    first, second = (udrl.load_dataset(f"{results.runs['folder'][0]}/replay") for results in (uninterrupted, resumed))
    assert first.info.hash == second.info.hash and len(first) == 1000


@pytest.mark.usefixtures("empty_figure_files")
def test_online_run_starts_from_a_dataset_or_stored_policy():
    offline = train_short_run(data=generate_dataset(skill=(0.9, 1)), env=None, steps=1, updates=1)
    assert offline.learning["collected_return"][0] > 8.5
    stored = offline.runs["folder"][0]
    assert train_short_run(policy=stored, steps=1, updates=1, out="on").learning["collected_return"][0] > 8.5
    assert train_short_run(steps=1, updates=1, out="anew").learning["collected_return"][0] < 6.5
    assert "not trained with rvs" in get_cli_error(
        "online", "online.env=toys:Cue-v0", f"online.policy={stored}", "method=rvs"
    )


def test_online_command_plots_learning_and_command_curves(tmp_path):
    run_cli("online", "online.steps=1500", "online.updates=5", "eval.episodes=1", "seeds=2", "compute.workers=1")
    assert {path.name for path in tmp_path.glob("results/online/*.png")} == {
        "learning_curves.png",
        "command_curves.png",
    }
    run_cli("evaluate", "out=results/online", "eval.commands=[12.3]", "compute.workers=1")
    run_cli(
        "run",
        "method=udrl",
        "seeds=1",
        *write_dataset_file(),
        *SMALL_OVERRIDES[:3],
        "out=results/online",
        "compute.workers=1",
    )
    run_cli("report", "out=results/online")
    results = udrl.load_results("results/online")
    assert results.summary["n_seeds"].tolist() == [2, 1] and (results.episodes["commanded_return"] == 12.3).sum() == 2
    assert "environment steps, online" in str(results) and results.learning["steps"].max() >= 1500


def test_train_online_rejects_settings_of_the_wrong_type():
    with pytest.raises(udrl.UserError, match=r"should be an offline_udrl\.Online"):
        udrl.train_online({"steps": 100})
