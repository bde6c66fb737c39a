"""Environments. Importing this package registers `D4RLHopper-v0` and its siblings with Gymnasium."""

import gymnasium as gym

for _task in ("Hopper", "HalfCheetah", "Walker2d", "Ant"):
    gym.register(f"D4RL{_task}-v0", f"offline_udrl.envs.d4rl:D4RL{_task}", max_episode_steps=1000)
