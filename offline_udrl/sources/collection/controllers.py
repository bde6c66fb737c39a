"""Scripted controllers whose skill goes from 0 to 1.

Low skill is a consistent flaw, not noise: a greedy clone would average noise away and come out an expert.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from offline_udrl.core.errors import UserError

Controller = Callable[[Any, float], Any]  # (observation, skill) -> action


def create_cartpole_controller(env: gym.Env[Any, Any]) -> Controller:
    """Balances the pole while drifting to the right, and leaves the track the sooner the less skill it has."""

    def act(observation: Any, skill: float) -> int:
        _, velocity, angle, spin = observation.tolist()
        drift = 2.4 / (0.02 * (20 + 380 * skill))
        return int(angle + 0.2 * spin + 0.08 * (velocity - drift) > 0)

    return act


def create_pendulum_controller(env: gym.Env[Any, Any]) -> Controller:
    """Pumps energy and catches the pendulum at the top. With less skill it settles for a lower swing."""

    def act(observation: Any, skill: float) -> np.ndarray:
        cos, sin, spin = observation.tolist()
        lacking = 30 * (max(0.0, 0.8 - skill) / 0.8) ** 3
        if cos > 0.85 and not lacking:
            torque = -10 * math.atan2(sin, cos) - 2 * spin
        else:
            torque = 0.5 * (15 * (1 - cos) - spin**2 / 2 - lacking) * math.copysign(min(1.0, abs(spin) + 0.5), spin)
        return np.array([max(-2.0, min(2.0, torque))], np.float32)

    return act


def create_acrobot_controller(env: gym.Env[Any, Any]) -> Controller:
    """Pushes against the upper link's swing. With less skill it does so only near the ends of each swing."""

    def act(observation: Any, skill: float) -> int:
        cos, sin, _, _, spin, _ = observation.tolist()
        phase = math.atan2(abs(spin), 2.7 * abs(math.atan2(sin, cos))) / (math.pi / 2)  # 0 at an end, 1 at the bottom
        return 1 if phase > 0.25 + 0.75 * skill else 2 * (spin < 0)

    return act


def create_lander_controller(env: gym.Env[Any, Any]) -> Controller:
    """Gymnasium's own heuristic. With less skill it aims beside the pad and underrates its descent."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    def act(observation: Any, skill: float) -> Any:
        biased_observation = observation.copy()
        biased_observation[0] -= 0.6 * (1 - skill)
        biased_observation[3] *= 0.5 + 0.5 * skill
        return heuristic(env, biased_observation)

    return act


def create_maze_controller(env: gym.Env[Any, Any]) -> Controller:
    """Steers through the cells on the shortest way to the goal, with a force that grows with skill."""
    maze = env.get_wrapper_attr("maze")
    free = {(i, j) for i, row in enumerate(maze.maze_map) for j, cell in enumerate(row) if cell != 1}
    towards = {}  # (cell, goal's cell) -> the next cell
    for goal in free:
        frontier = deque([goal])
        while frontier:
            i, j = frontier.popleft()
            for cell in ((i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)):
                if cell in free and cell != goal and (cell, goal) not in towards:
                    towards[cell, goal] = (i, j)
                    frontier.append(cell)

    def act(observation: Any, skill: float) -> np.ndarray:
        position, velocity, goal = *np.split(observation["observation"], 2), observation["desired_goal"]
        step = towards.get((tuple(maze.cell_xy_to_rowcol(position)), tuple(maze.cell_xy_to_rowcol(goal))))
        target = goal if step is None else maze.cell_rowcol_to_xy(np.array(step))
        return (np.clip(4 * (target - position) - 1.5 * velocity, -1, 1) * (0.2 + 0.8 * skill)).astype(np.float32)

    return act


CONTROLLERS = {
    "CartPole": create_cartpole_controller,
    "Pendulum": create_pendulum_controller,
    "Acrobot": create_acrobot_controller,
    "LunarLander": create_lander_controller,
    "PointMaze": create_maze_controller,
}


def create_controller(env_id: str, env: gym.Env[Any, Any]) -> Controller:
    for family, make in CONTROLLERS.items():
        if env_id.startswith(family):
            return make(env)
    raise UserError(
        f"there is no scripted controller for {env_id}, only for {', '.join(CONTROLLERS)}. "
        "Set collect.policy to random, to your_module:function, or to a stored policy."
    )
