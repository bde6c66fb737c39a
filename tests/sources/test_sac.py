"""The SAC suite, at a hundredth of its size."""

from pathlib import Path

import numpy as np
import pytest

import offline_udrl as udrl
from offline_udrl.sources.collection import sac
from offline_udrl.sources.load import prepare
from offline_udrl.sources.presets import D4RL_RETURNS

TASKS = ("halfcheetah", "hopper", "walker2d")


def test_snapshots_are_small():
    assert sum(path.stat().st_size for path in Path(sac.__file__).with_name("agents").iterdir()) < 4e6


@pytest.mark.parametrize("task", TASKS)
def test_medium_agent_is_near_d4rls_and_the_expert_is_better(task):
    *_, medium, expert = sac.load_snapshots(task)
    returns = [
        np.mean([item["rewards"].sum() for item in sac._collect(task, agent, 8000, 0)]) for agent in (medium, expert)
    ]
    assert returns[0] == pytest.approx(D4RL_RETURNS[f"{task}-medium-v2"][1], rel=0.25) and returns[1] > returns[0]
    assert sum(sac.get_recipe(task, "replay").values()) == pytest.approx(
        D4RL_RETURNS[f"{task}-medium-replay-v2"][0], rel=0.001
    )


def test_set_is_generated_once_fits_its_environment_and_is_not_called_d4rls(monkeypatch):
    monkeypatch.setattr(sac, "STEPS", 6000)
    monkeypatch.setattr(sac, "SHARD", 2000)
    data = prepare(udrl.load_dataset("sac-hopper-medium-expert"))
    assert 5000 < len(data) < 8000 and data.complete.all() and len(set(data.returns)) == len(data.returns)
    assert (data.info.env.id, data.info.caveats, data.info.d4rl, data.info.reference.high) == (
        "D4RLHopper-v0",
        (),
        None,
        3234.3,
    )
    *_, medium, _ = sac.load_snapshots("hopper")
    assert np.array_equal(data.actions[: data.lengths[0]], sac._collect("hopper", medium, 1500, 0)[0]["actions"])
    monkeypatch.setattr(sac, "get_recipe", None)
    assert udrl.load_dataset("sac-hopper-medium-expert").info.hash == data.info.hash
