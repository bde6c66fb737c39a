"""Train SAC on one of D4RL's locomotion tasks, and keep snapshots of its actor.

    pip install stable-baselines3
    python datasets/train_sac.py Hopper FOLDER

FOLDER/hopper/STEPS.npz is the actor after that many steps, in half precision. A stopped run goes on from its last
checkpoint when the command is repeated.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC

STEPS, SNAPSHOT_EVERY, CHECKPOINT_EVERY = 700_000, 5000, 25_000


def snapshot(model: SAC, path: Path) -> None:
    actor = model.actor
    layers = {"0": actor.latent_pi[0], "1": actor.latent_pi[2], "_mean": actor.mu, "_log_std": actor.log_std}
    weights = {f"W{name}": layer.weight for name, layer in layers.items()}
    weights |= {f"b{name}": layer.bias for name, layer in layers.items()}
    np.savez(path, **{name: tensor.detach().half().numpy() for name, tensor in weights.items()})


def train(task: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    env = gym.make(f"offline_udrl.envs:D4RL{task}-v0")
    if (folder / "model.zip").exists():
        model = SAC.load(folder / "model.zip", env)
        model.load_replay_buffer(folder / "buffer.pkl")
    else:
        # The actor is small enough to ship. A higher rate and 3-step returns than usual make up for a short run.
        network = {"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}}
        quicker = {"learning_rate": 1e-3, "n_steps": 1 if task == "HalfCheetah" else 3, "learning_starts": 5000}
        model = SAC("MlpPolicy", env, buffer_size=STEPS, policy_kwargs=network, seed=0, **quicker)
    while model.num_timesteps < STEPS:
        model.learn(SNAPSHOT_EVERY, reset_num_timesteps=False)
        snapshot(model, folder / f"{model.num_timesteps}.npz")
        recent = [episode["r"] for episode in model.ep_info_buffer][-10:]
        print(f"{task}: {model.num_timesteps:,} steps, return {np.mean(recent):.0f}", flush=True)
        if model.num_timesteps % CHECKPOINT_EVERY == 0:
            for save, name in ((model.save_replay_buffer, "buffer.pkl"), (model.save, "model.zip")):
                save(folder / f"partial-{name}")
                (folder / f"partial-{name}").replace(folder / name)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    train(sys.argv[1], Path(sys.argv[2], sys.argv[1].lower()))
