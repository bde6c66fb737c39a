"""The comparison in plain PyTorch: data in tensors, an MLP, Adam, fp32, one policy call for each step."""

import time

import gymnasium as gym
import h5py
import numpy as np
import torch
from harness import serve_call
from torch import nn


def _load_arrays(data: str) -> tuple[torch.Tensor, torch.Tensor, list[np.ndarray]]:
    with h5py.File(data) as file:
        ends = np.flatnonzero((file["terminals"][:] | file["timeouts"][:])[:-1]) + 1
        return (
            torch.tensor(file["observations"][:]),
            torch.tensor(file["actions"][:]),
            np.split(file["rewards"][:], ends),
        )


def _train_network(
    inputs: torch.Tensor, actions: torch.Tensor, updates: int, weights: torch.Tensor | None = None
) -> tuple[nn.Module, float]:
    """Return the network, and its updates per second after the first tenth."""
    network = nn.Sequential(
        nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, actions.shape[1])
    ).to(inputs.device)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates) if weights is not None else None
    cumulative_weights = None if weights is None else weights.double().cumsum(0)
    for update in range(updates):
        if update == updates // 10:
            start_time = time.perf_counter()
        rows = (
            torch.randint(len(inputs), (256,), device=inputs.device)
            if cumulative_weights is None
            else torch.searchsorted(cumulative_weights, torch.rand(256).double() * cumulative_weights[-1])
        )
        loss = nn.functional.mse_loss(network(inputs[rows]), actions[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if schedule:
            schedule.step()
    loss.item()  # a GPU has then finished
    return network, (updates - updates // 10) / (time.perf_counter() - start_time)


def measure_update_rate(data: str, updates: int, device: str = "cpu") -> float:
    states, actions = (tensor.to(device) for tensor in _load_arrays(data)[:2])
    return _train_network((states - states.mean(0)) / states.std(0), actions, updates)[1]


def run_job(data: str, env: str, runs: list[tuple[str, int]], updates: int, commands: list[tuple[float, int]]) -> int:
    """Train and score each (method, seed) of `runs`, and return the environment steps taken."""
    states, actions, rewards = _load_arrays(data)
    returns, lengths = np.array([episode.sum() for episode in rewards]), np.array([len(episode) for episode in rewards])
    labels = np.concatenate(
        [np.column_stack([episode[::-1].cumsum()[::-1], np.arange(len(episode), 0, -1)]) for episode in rewards]
    )
    weighting = {
        "filtered_bc": returns >= np.quantile(returns, 0.9),
        "rwr": np.exp((returns - returns.max()) / np.ptp(returns) / 0.1),
    }
    simulator, steps = gym.make(env), 0
    for method, seed in runs:
        torch.manual_seed(seed)
        inputs = torch.cat([states, torch.tensor(labels).float()], 1) if method == "udrl" else states
        mean, deviation = inputs.mean(0), inputs.std(0)
        weights = torch.tensor(np.repeat(weighting.get(method, np.ones(len(returns))), lengths))
        network, _ = _train_network((inputs - mean) / deviation, actions, updates, weights)
        for desired_return, horizon in (commands if method == "udrl" else commands[:1]) * 10:
            observation, is_done = simulator.reset(seed=steps)[0], False
            while not is_done:
                policy_input = np.append(observation, (desired_return, horizon)) if method == "udrl" else observation
                with torch.no_grad():
                    action = network((torch.tensor(policy_input, dtype=torch.float32) - mean) / deviation)
                observation, reward, terminated, truncated, _ = simulator.step(action.clamp(-1, 1).numpy())
                desired_return, horizon = desired_return - float(reward), max(horizon - 1, 1)
                is_done = terminated or truncated
                steps += 1
    return steps


if __name__ == "__main__":
    serve_call(globals())
