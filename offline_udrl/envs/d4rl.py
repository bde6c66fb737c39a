"""Gymnasium's `-v4` locomotion tasks, with the inertias and contact margins under which D4RL's data was recorded."""

import warnings
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.ant_v4 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from gymnasium.envs.mujoco.walker2d_v4 import Walker2dEnv

from offline_udrl.environments import restore_contact_margins


def restore_inertias(model: mujoco.MjModel, path: str) -> None:
    """Weigh each capsule as MuJoCo once did: as a cylinder that reaches half a radius past each end of its middle.

    Only the bodies' masses and inertias change. Collisions used the true capsule then, as they do now.
    """
    spec = mujoco.MjSpec.from_file(path)
    spec.compile()  # this gives the geoms their ids
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = model.geom_size[geom.id]
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
            geom.pos, geom.quat = model.geom_pos[geom.id], model.geom_quat[geom.id]
            geom.fromto[0], geom.alt.type = np.nan, mujoco.mjtOrientation.mjORIENTATION_QUAT
    old = spec.compile()
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(old, name)
    mujoco.mj_setConst(model, mujoco.MjData(model))


class _AsInD4RL(MujocoEnv):
    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        # HalfCheetah's file uses a deprecated attribute, and MuJoCo would log that to the working directory.
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda message: None)
        try:
            model, data = super()._initialize_simulation()
            with warnings.catch_warnings(action="ignore"):
                restore_inertias(model, self.fullpath)
        finally:
            mujoco.set_mju_user_warning(handler)
        restore_contact_margins(model)
        return model, data

    def step(self, action: Any) -> Any:
        """D4RL clipped each action to its bounds, before the reward charged for it."""
        return super().step(np.asarray(action).clip(-1, 1))


class D4RLHopper(_AsInD4RL, HopperEnv):
    pass


class D4RLHalfCheetah(_AsInD4RL, HalfCheetahEnv):
    pass


class D4RLWalker2d(_AsInD4RL, Walker2dEnv):
    pass


class D4RLAnt(_AsInD4RL, AntEnv):
    """It follows the same rules, but neither an agent nor data of D4RL's was available to verify it with."""
