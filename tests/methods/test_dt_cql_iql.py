"""What is particular to the methods that bring their own networks and loss."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import create_agent, generate_dataset, make_dataset_with_returns, parametrize_action_type, train_method

import offline_udrl as udrl
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.methods.cql import compute_soft_maximum
from offline_udrl.methods.value_based import Critics
from offline_udrl.policies.policy import Policy
from offline_udrl.training.loop import Trainer, resolve_settings


def test_dt_attention_is_causal():
    data = generate_dataset(discrete=False)
    network = train_method(udrl.DT(width=16, context=6), data, updates=1).copy_policy().networks.policy
    window = [torch.randn(1, 6, 1), torch.randn(1, 6, 1), torch.randn(1, 6, 1)]
    times, before = torch.arange(6)[None], [tensor.clone() for tensor in window]
    window[0][:, 4:], window[1][:, 4:], window[2][:, 4:] = 9, 9, 9  # step 4's previous action is step 3's own
    first, second = network(*before, times), network(*window, times)
    assert torch.equal(first[:, :4], second[:, :4]) and not torch.allclose(first[:, 4], second[:, 4])


def build_unscaled_policy(method, data):
    return Policy(method, method.design(data, udrl.Train()))


def test_dt_windows_stop_at_episode_boundaries():
    data, method = make_dataset_with_returns([3, 2], [3, 2]), udrl.DT(context=4)
    batch = method.examples(data, np.array([1, 3]), build_unscaled_policy(method, data), None)
    assert batch["real"].tolist() == [[True, True, False, False]] * 2
    assert batch["commands"][..., 0].tolist() == [[2, 1, 1, 1]] * 2
    assert batch["times"][:, :2].tolist() == [[1, 2], [0, 1]]


def test_dt_batched_rollout_matches_per_episode_windows():
    data = generate_dataset(discrete=False)
    agent = create_agent(train_method(udrl.DT(width=16, context=3), data, updates=3))
    policy, episodes = agent.policy, [Episode(seed, agent.command(7)) for seed in range(3)]
    list(SimulatorPool(data.info.env.make, 2).roll_out(agent, episodes, record=True))
    for episode in episodes:
        actions = torch.tensor(data.info.actions.encode(np.array(episode.actions)))
        left = torch.tensor(7 - np.cumsum([0, *episode.rewards[:-1]]))[:, None]
        states = policy.states(np.array(episode.observations[:-1]))
        history = (states, policy.scale_command(left), actions.roll(1, 0), torch.arange(10))
        for t in range(10):
            naive = policy.networks.policy(*(tensor[None, max(0, t - 2) : t + 1] for tensor in history))[0, -1]
            assert naive.tanh().item() == pytest.approx(actions[t].item(), abs=1e-5)


class Crossing(gym.Env):
    """Start -> middle, then up to a reward or down to none."""

    def __init__(self, discrete):
        self.observation_space = spaces.Box(0, 1, (3,))
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return np.eye(3)[0], {}

    def step(self, action):
        up, self.at = np.ravel(action)[0] > 0, self.at + 1
        return np.eye(3)[self.at], float(up and self.at == 2), not up or self.at == 2, False, {}


@parametrize_action_type
def test_value_methods_stitch_partial_trajectories_unlike_bc(discrete):
    """No episode goes from the start to the reward. Most leave at once; a few time out in the middle."""

    def make_episode(states, ups, reward, terminal):
        actions = np.array(ups) if discrete else (np.array(ups) - 0.5)[:, None]
        return {"observations": np.eye(3)[states], "actions": actions, "rewards": [reward], "terminated": terminal}

    leave, approach = make_episode([0, 2], [0], 0.0, True), make_episode([0, 1], [1], 0.0, False)
    finish, miss = make_episode([1, 2], [1], 1.0, True), make_episode([1, 2], [0], 0.0, True)
    data = udrl.load_dataset([leave] * 6 + [approach] * 4 + [finish] * 5 + [miss] * 5)
    value = {"target_rate": 0.1, "return_range": 10}
    for method, expected in (
        (udrl.BC(), 0),
        (udrl.IQL(**value), 1),
        (udrl.CQL(**value, weight=0.5, samples=2), 1),
        (udrl.TD3BC(**value), 1),
    ):
        agent = create_agent(train_method(method, data, updates=300, learning_rate=5e-3))
        (rolled,) = SimulatorPool(lambda: Crossing(discrete)).roll_out(agent, [Episode(0)])
        assert rolled.achieved_return == expected, method.name


def test_value_methods_bootstrap_except_at_terminals():
    def make_episode(count, observed, terminal):
        return {
            "observations": np.arange(observed)[:, None],
            "actions": np.zeros(count, int),
            "rewards": np.ones(count),
            "terminated": terminal,
        }

    data = udrl.load_dataset(
        [make_episode(2, 2, True), make_episode(3, 4, False), make_episode(2, 3, False), make_episode(3, 3, False)],
        time_limit=3,
    )
    method = dataclasses.replace(udrl.IQL(), discount=0.5)
    batch = method.examples(data, np.array([1, 4, 6]), build_unscaled_policy(method, data), None)
    assert batch["discounts"].tolist() == [0, 0.5, 0.5] and batch["next_states"][1:, 0].tolist() == [3, 2]
    assert method.step_weights(data).tolist() == [1] * 9 + [0]


def test_cql_sampled_gradient_matches_exact_logsumexp():
    torch.manual_seed(0)
    critics = Critics(
        dataclasses.replace(
            build_unscaled_policy(udrl.CQL(), generate_dataset(discrete=False)).sizes, state=2, hidden=(16,)
        )
    )
    states, proposals, densities = torch.randn(40_000, 2), torch.randn(12, 40_000, 1) * 3, torch.randn(12, 40_000)
    exact = torch.stack(
        [critics(states, proposal) - density for proposal, density in zip(proposals, densities, strict=True)]
    ).logsumexp(0)
    sampled = compute_soft_maximum(critics, states, proposals, densities)
    assert torch.allclose(sampled, exact, atol=1e-5)
    expected, actual = (
        torch.autograd.grad(maximum.mean(), critics.members[1][2].weight)[0] for maximum in (exact, sampled)
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_td3_bc_loss_matches_the_paper_and_delays_policy_updates():
    data, method = generate_dataset(discrete=False), udrl.TD3BC(noise=0)
    trainer = Trainer(method, data, udrl.Train(hidden=(8,), batch_size=16, precision="fp32"), [0])
    networks, moved = trainer.learners[0].networks, []
    for _ in range(5):
        before = networks.policy.layers[0].weight.clone(), networks["target"].members[0][0].weight.clone()
        trainer.advance(1)
        moved.append(
            [
                not networks.policy.layers[0].weight.equal(before[0]),
                not networks["target"].members[0][0].weight.equal(before[1]),
            ]
        )
    assert moved == [[False, False], [True, True]] * 2 + [[False, False]]

    block, networks.phase = trainer.batches.sample_block(trainer.sampler, [9], [0.5]), 1
    batch = {name: tensor[0, 0] for name, tensor in block.items()}
    s, a, s2, none = batch["states"], batch["actions"], batch["next_states"], batch["commands"]
    backup = batch["rewards"] + batch["discounts"] * networks["target"](
        s2, networks["policy_target"](s2, none).tanh()
    ).amin(0)
    policy_actions = networks.policy(s, none).tanh()
    value = networks["critics"](s, policy_actions)[0]
    critics = sum((values - backup).square().mean() for values in networks["critics"](s, a))
    expected = critics - 2.5 / value.abs().mean() * value.mean() + (policy_actions - a).square().mean()
    assert method.loss(networks, batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_dt_scales_by_maximum_return_and_value_methods_get_more_updates():
    data = generate_dataset()
    assert (
        train_method(udrl.DT(width=8, layers=1), data, updates=1).copy_policy().commands(np.full((1, 4), 5.0)).item()
        == 0.5
    )
    assert [resolve_settings(udrl.Train(), method, data).updates for method in (udrl.BC(), udrl.IQL())] == [
        4000,
        80_000,
    ]
    assert resolve_settings(udrl.Train(updates=7), udrl.IQL(), data).updates == 7
