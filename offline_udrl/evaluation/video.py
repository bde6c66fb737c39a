"""A video of one episode at a chosen command."""

from pathlib import Path

import gymnasium as gym

from offline_udrl.core import files
from offline_udrl.core.errors import UserError, create_extra_error, require
from offline_udrl.core.settings import Eval
from offline_udrl.envs.environment import Environment, get_internal_time_limit
from offline_udrl.policies.agent import Agent


def record_video(agent: Agent, environment: Environment, desired_return: float, settings: Eval, path: Path) -> None:
    """Write one episode of `agent` in `environment`, commanded `desired_return`, to the video file `path`."""
    imageio = require("imageio.v2", extra="video", what="a video")
    require("imageio_ffmpeg", extra="video", what="a video")
    with environment.make(render_mode="rgb_array") as env, files.replace_atomically(path) as partial:
        observation, _ = env.reset(seed=settings.seed)
        agent.reset(desired_return, goal=settings.goal, seed=settings.seed)
        reward = 0.0
        with imageio.get_writer(partial, fps=env.metadata.get("render_fps", 30), macro_block_size=2) as video:
            for _ in range((env.spec and env.spec.max_episode_steps) or get_internal_time_limit(env) or 0):
                try:
                    video.append_data(env.render())
                except gym.error.DependencyNotInstalled as error:
                    raise create_extra_error("a video", "video") from error
                except Exception as error:  # each OpenGL backend fails in its own way
                    raise UserError(
                        f"{environment.id} cannot be drawn: {error}. With no display, set MUJOCO_GL=osmesa or egl."
                    ) from error
                observation, step_reward, terminated, truncated, _ = env.step(agent.act(observation, reward))
                reward = float(step_reward)
                if terminated or truncated:
                    break
