"""Data ablations keep the episodes that they say, and are never taken for separate tasks."""

import numpy as np
import pytest
from toys import generate_episodes, run_methods, write_dataset_file
from writers import d4rl, random_episodes

import offline_udrl as udrl
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.training.loop import resolve_settings

EPISODES = random_episodes([5] * 50)
RETURNS = [item["rewards"].sum() for item in EPISODES]


def test_fractions_repeat_are_nested_and_keep_whole_episodes():
    small, again, large = (udrl.load_dataset(EPISODES, fraction=item) for item in (0.14, 0.14, 0.5))
    assert (len(small.lengths), len(large.lengths), small.info.hash) == (7, 25, again.info.hash)
    assert set(small.returns) == set(again.returns) < set(large.returns) and small.info.hash != large.info.hash
    for start, stop, returns in zip(small.starts, small.stops, small.returns, strict=True):
        episode = EPISODES[np.argmin(np.abs(np.subtract(RETURNS, returns)))]
        assert np.array_equal(small.observations[start:stop], episode["observations"][:-1])


def test_ablation_keeps_the_whole_datasets_budget():
    episodes = random_episodes([1000] * 200)
    datasets = udrl.load_dataset(episodes), udrl.load_dataset(episodes, fraction=0.1)
    assert [resolve_settings(udrl.Train(), udrl.IQL(budget=1), data).updates for data in datasets] == [5000, 5000]
    assert len({resolve_settings(udrl.Train(), udrl.BC(), data).updates for data in datasets} - {4000}) == 1


def test_best_are_withheld_and_the_sweep_passes_them():
    profile = ReturnStatistics.of(udrl.load_dataset(EPISODES, drop_best=0.2))
    assert np.allclose(np.sort(profile.returns), np.sort(RETURNS)[:40]) and np.isclose(profile.withheld, max(RETURNS))
    assert profile.headline == profile.returns.max() and profile.withheld in profile.sweep[:-1]


def test_sources_are_mixed_before_the_best_are_dropped():
    others = random_episodes([3] * 10, seed=1)
    data = udrl.load_dataset(d4rl("a.h5", EPISODES), mix=[d4rl("b.h5", others)], drop_best=0.5, ends="flags")
    assert np.allclose(np.sort(data.returns), np.sort([*RETURNS, *(item["rewards"].sum() for item in others)])[:30])
    with pytest.raises(udrl.UserError, match="differ in their actions"):
        udrl.load_dataset("a.h5", mix=[d4rl("c.h5", random_episodes([3, 3], discrete=True))])


def test_ablations_are_rows_of_their_own_and_are_averaged_only_across_datasets():
    def add(name, **ablation):
        data = udrl.load_dataset(sources[name], env="Cue-v0", name=name, **ablation)
        table = str(run_methods(udrl.BC(), data=data, seeds=1)[1])
        return [line.split(" | ")[0][2:] for line in table.splitlines() if line.startswith("|")][2:]

    write_dataset_file("more.h5")
    sources = {"a": generate_episodes(), "b": "more.h5"}
    assert add("a", fraction=0.5) == ["a (50% of episodes)"]
    add("a", drop_best=0.2), add("a", mix=["more.h5"])
    assert add("a", fraction=1) == ["a (50% of episodes)", "a (best 20% dropped)", "a (mixed with more)", "a"]
    assert not udrl.load_results("out").write().out.joinpath("iqm.csv").exists()
    assert add("b", fraction=0.5)[:3] == ["a (50% of episodes)", "b (50% of episodes)", "Average (50% of episodes)"]
