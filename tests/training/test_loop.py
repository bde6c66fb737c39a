"""The loop against plain PyTorch, and what bf16 must not round."""

import numpy as np
import pytest
import torch
from toys import generate_dataset, train_method

import offline_udrl as udrl
from offline_udrl.training.loop import Trainer


@pytest.mark.parametrize(("decay", "norm"), [(0.0, None), (0.1, 0.05)])
def test_trainer_equals_a_plain_pytorch_loop(decay, norm):
    data, method = generate_dataset(discrete=False), udrl.BC(weight_decay=decay, gradient_norm=norm)
    trainer = Trainer(method, data, udrl.Train(updates=30, hidden=(16,), precision="fp32"), [0])
    first, last = trainer.copy_policy().networks.policy.layers
    reference = torch.nn.Sequential(first, torch.nn.ReLU(), last)
    optimiser = torch.optim.AdamW(reference.parameters(), weight_decay=decay)
    states = torch.tensor((data.observations - data.observations.mean()) / data.observations.std())
    for step, rows in enumerate(trainer.sampler.draw(np.random.default_rng([0, 1, 0]), 30 * 256).reshape(30, 256)):
        optimiser.param_groups[0]["lr"] = (
            8e-3 * min(1, (step + 0.5) / 1.5) * (1 + np.cos(np.pi * (step + 0.5) / 30)) / 2
        )
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(reference(states[rows]), torch.tensor((data.actions[rows] + 0.5) / 2.5)).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), norm or np.inf)
        optimiser.step()
    list(trainer.run())
    assert torch.allclose(trainer.copy_policy().networks.policy(states, states[:, :0]), reference(states), atol=1e-5)


@pytest.mark.parametrize("discrete", [True, False])
def test_critic_in_bf16_resolves_close_values(discrete):
    data = generate_dataset(discrete=discrete)
    trainer = Trainer(udrl.IQL(), data, udrl.Train(hidden=(64, 64), precision="bf16"), [0])
    critics = trainer.learners[0].networks["critics"]
    for twin in critics.members:  # half of a value near 90 comes from the product, and half from the bias
        twin[2].weight.data[0], twin[2].bias.data[0], twin[4].weight.data[:, 0], twin[4].bias.data[:] = 0, 1, 45, 45
    states, actions = torch.linspace(-1, 1, 200)[:, None], torch.zeros(200, 1, dtype=torch.long if discrete else None)
    with torch.autocast("cpu", torch.bfloat16):
        values = critics(states, actions)
    exact = critics(states, actions)
    assert values.dtype == torch.float32 and (values - exact).abs().max() < 0.005
    assert (exact.bfloat16() - exact).abs().max() > 0.02


def test_every_network_learns_in_bf16_even_if_it_is_first_called_without_gradients():
    trainer = train_method(udrl.IQL(), generate_dataset(), updates=1, hidden=(64, 64), precision="bf16")
    states = trainer.learners[0].optimiser.state
    assert all(states[parameter]["exp_avg"].any() for parameter in trainer.learners[0].networks["value"].parameters())


def test_result_describes_the_latest_data():
    trainer, new_data = train_method(udrl.BC(), generate_dataset(episodes=10), updates=1), generate_dataset(episodes=20)
    assert len(trainer.get_result(0)[1].returns) == 10
    trainer.set_data(new_data)
    assert trainer.get_result(0)[1].returns.tolist() == new_data.returns.tolist()
