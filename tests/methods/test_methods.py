"""One battery for every YAML in conf/method, then what is particular to the supervised ones."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    create_agent,
    evaluate_returns,
    generate_dataset,
    has_same_weights,
    load_method,
    make_dataset_with_returns,
    parametrize_action_type,
    parametrize_method,
    train_method,
)

import offline_udrl as udrl
from offline_udrl.data.sampling import Sampler, select_holdout
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.load import prepare
from offline_udrl.training import checkpoints
from offline_udrl.training.loop import Trainer
from offline_udrl.training.runners import SequentialRunner


@parametrize_method
@parametrize_action_type
def test_method_learns_and_survives_save_and_load(name, discrete):
    data = generate_dataset("Walk-v0", discrete=discrete, skill=(0.8, 1))
    trainer = train_method(load_method(name), data, updates=200, learning_rate=5e-3)
    agent = create_agent(trainer)
    assert evaluate_returns(agent, data, commands=[5]).min() == 5

    checkpoints.save_policy(Path("policy.pt"), agent.policy, agent.profile)
    reloaded, env = udrl.load_policy("policy.pt"), data.info.env.make()
    observation, reward = env.reset(seed=1)[0], 0
    agent.reset(seed=0)
    reloaded.reset(seed=0)
    for _ in range(5):
        action = agent.act(observation, reward)
        assert np.array_equal(reloaded.act(observation, reward), action)
        observation, reward, *_ = env.step(action)


@parametrize_method
@parametrize_action_type
def test_training_resumes_exactly_and_depends_on_the_seed(name, discrete):
    data, method = generate_dataset("Walk-v0", discrete=discrete, episodes=20), load_method(name)
    train = udrl.Train(updates=52, hidden=(16,), batch_size=16)
    uninterrupted, interrupted = Trainer(method, data, train, [0]), Trainer(method, data, train, [0])
    list(uninterrupted.run())
    assert next(interrupted.run()) == 50
    torch.rand(1)
    resumed = Trainer(method, data, train, [0], states=[interrupted.get_state()])
    list(resumed.run())
    assert (
        has_same_weights(uninterrupted.copy_policy(), resumed.copy_policy()) and uninterrupted.curves == resumed.curves
    )
    assert not has_same_weights(*(Trainer(method, data, train, [seed]).copy_policy() for seed in (0, 1)))


@parametrize_method
@parametrize_action_type
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kernel_replay_is_bitwise_equal_to_eager_execution(name, discrete, precision):
    data = generate_dataset("Walk-v0", discrete=discrete, episodes=20)
    train = udrl.Train(updates=9, hidden=(16,), batch_size=16, precision=precision)
    replayed, eager = (Trainer(load_method(name), data, train, [0]) for _ in range(2))
    eager.runner = SequentialRunner(eager.learners[0].update, eager.method.cycle())
    assert list(replayed.run()) == list(eager.run())
    assert replayed.runner.replay_count == 9 - 2 * eager.method.cycle()
    assert has_same_weights(replayed.learners[0].networks, eager.learners[0].networks)


@parametrize_method
def test_method_trains_in_bf16(name):
    data = generate_dataset("Walk-v0", discrete=False, episodes=20)
    low, full = (
        train_method(load_method(name), data, updates=5, batch_size=16, precision=precision)
        for precision in ("bf16", "fp32")
    )
    assert not has_same_weights(low.copy_policy(), full.copy_policy())
    assert low.curves[0][-1][1] == pytest.approx(full.curves[0][-1][1], rel=0.05)


@pytest.mark.parametrize(
    "method", [udrl.FilteredBC(fraction=1), udrl.FilteredBC(fraction=1, of="steps"), udrl.RWR(temperature=np.inf)]
)
def test_uniform_weights_reduce_to_bc(method):
    data = generate_dataset()
    assert has_same_weights(train_method(method, data).copy_policy(), train_method(udrl.BC(), data).copy_policy())


def test_filtered_bc_keeps_ties_and_can_count_steps():
    data = make_dataset_with_returns([1, 8, 4, 4, 2], [1, 8, 1, 1, 1])
    assert udrl.FilteredBC(fraction=0.4).step_weights(data)[data.starts].tolist() == [0, 1, 1, 1, 0]
    assert udrl.FilteredBC(fraction=0.4, of="steps").step_weights(data)[data.starts].tolist() == [0, 1, 0, 0, 0]


def test_rwr_and_rcp_weights_follow_their_formulas():
    returns = np.array([-30.0, -20, -10])
    assert udrl.RWR(temperature=0.5).episode_weights(returns) == pytest.approx(np.exp([-2, -1, 0]))
    assert udrl.RCP(temperature=0.25, max_weight=3).episode_weights(returns) == pytest.approx([np.exp(-2), 1, 3])


@given(st.lists(st.sampled_from([0, 0, 1, 1, 0.25, 7]), min_size=1, max_size=12).filter(any))
def test_sampler_draws_rows_in_proportion_to_weights(weights):
    weights = np.array(weights, float)
    frequencies = np.bincount(Sampler(weights).draw(np.random.default_rng(0), 40_000), minlength=len(weights)) / 40_000
    assert frequencies == pytest.approx(weights / weights.sum(), abs=0.012) and not frequencies[weights == 0].any()
    assert Sampler(weights).effective_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


def test_filtered_bc_holdout_uses_only_selected_episodes():
    data = make_dataset_with_returns(range(100), [2] * 100)
    assert len(train_method(udrl.FilteredBC(fraction=0.1), data).curves[0][-1]) == 2
    trainer = train_method(udrl.FilteredBC(fraction=0.6), data)
    rows = trainer.holdout_sampler.draw(np.random.default_rng(0), 100)
    assert len(trainer.curves[0][-1]) == 3 and set(data.returns[data.episode_of[rows]]) == {50}


@pytest.mark.parametrize("of", ["episodes", "steps"])
@pytest.mark.parametrize("fraction", [0.1, 0.5])
@pytest.mark.parametrize("failures", [[0] * 97, [0] * 90 + [-1] * 7])
def test_filtered_bc_drops_ties_that_outnumber_better_episodes(of, fraction, failures):
    data = make_dataset_with_returns([1, 1, 1, *failures], [3] * 100)
    assert np.flatnonzero(udrl.FilteredBC(fraction=fraction, of=of).step_weights(data)[data.starts]).tolist() == [
        0,
        1,
        2,
    ]


def test_filtered_bc_keeps_all_ties_at_the_maximum():
    data = make_dataset_with_returns([5] * 60 + [1] * 40, [1] * 100)
    assert udrl.FilteredBC().step_weights(data).sum() == 60


def test_holdout_is_excluded_from_training_and_omits_the_best_episode():
    data = make_dataset_with_returns(range(100), [2] * 100)
    holdout_mask = select_holdout(data, 0.1)
    assert data.returns[holdout_mask[data.starts]].tolist() == list(range(0, 100, 10))
    assert not holdout_mask[
        Trainer(udrl.BC(), data, udrl.Train(holdout=0.1), [0]).sampler.draw(np.random.default_rng(0), 5000)
    ].any()


@pytest.mark.parametrize(
    "method",
    [udrl.UDRL(), udrl.UDRL(mixing="concatenated"), udrl.GuardedUDRL()],
    ids=["gated", "concatenated", "guarded"],
)
def test_udrl_achieves_commanded_returns(method):
    data = generate_dataset(episodes=400)
    agent = create_agent(train_method(method, data, updates=700, learning_rate=1e-2, batch_size=128))
    assert evaluate_returns(agent, data, commands=[1, 5, 9], episodes=4)[4:].reshape(3, 4).mean(
        axis=1
    ) == pytest.approx([1, 5, 9], abs=0.5)


def test_shuffled_command_is_ignored():
    data = generate_dataset(episodes=400, skill=(0.4, 1))
    assert (
        evaluate_returns(
            create_agent(train_method(udrl.UDRL(shuffled=True), data, updates=300)), data, commands=[3]
        ).min()
        == 10
    )


def test_rollout_results_do_not_depend_on_pool_width():
    data = udrl.load_dataset(udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=3, time_limit=30)))
    agent = create_agent(train_method(udrl.UDRL(), data, updates=5, gaussian=True), greedy=False)

    def roll_out_returns(width):
        episodes = [Episode(seed, agent.command()) for seed in range(20)]
        list(SimulatorPool(data.info.env.make, width).roll_out(agent, episodes))
        return [episode.achieved_return for episode in episodes]

    assert roll_out_returns(1) == roll_out_returns(7) == roll_out_returns(48)


def test_constant_column_is_masked_and_actions_stay_in_bounds():
    rng = np.random.default_rng(0)
    columns = {
        "observations": np.column_stack([rng.normal(size=(99, 2)), np.zeros(99)]),
        "actions": rng.normal(size=(99, 1)) * 9,
    }
    data = udrl.load_dataset(
        columns | {"rewards": np.ones(99), "terminals": np.ones(99)}, env="Pendulum-v1", other_dynamics=True
    )
    agent = create_agent(train_method(udrl.BC(), prepare(data), gaussian=True))
    assert agent.act(np.array([1, 2, 0])) == agent.act(np.array([1, 2, 50]))
    assert abs(agent.act(np.array([1e4, -1e4, 0]))) <= 2


def test_multidiscrete_actions_are_learned():
    states = np.arange(60) % 6
    actions = np.column_stack([states % 2, states % 3 - 1])
    data = udrl.load_dataset(
        {"observations": np.eye(6)[states], "actions": actions, "rewards": np.ones(60), "terminals": np.ones(60)}
    )
    for method in (udrl.BC(), udrl.IQL(), udrl.CQL(policy_share=1), udrl.DT(width=16, layers=1, context=1)):
        agent = create_agent(train_method(method, data, updates=100, learning_rate=1e-2))
        assert [agent.reset() or agent.act(np.eye(6)[state]).tolist() for state in range(6)] == actions[:6].tolist()


def test_non_finite_loss_stops_training():
    with pytest.raises(udrl.UserError, match="finite"):
        train_method(udrl.BC(), generate_dataset(discrete=False), learning_rate=1e30)


@pytest.mark.parametrize("fraction", [0.02, 0.15, 0.3, 0.4, 0.5])
def test_holdout_is_the_requested_fraction_of_episodes(fraction):
    trainer = Trainer(udrl.BC(), make_dataset_with_returns(range(100), [2] * 100), udrl.Train(holdout=fraction), [0])
    assert trainer.sampler.effective_size == pytest.approx(200 * (1 - fraction))
