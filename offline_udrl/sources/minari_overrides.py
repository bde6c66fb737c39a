"""Standard datasets whose own description does not match their data: how each is scored, or why it is not."""

import dataclasses
import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from offline_udrl.core.errors import UserError
from offline_udrl.envs.environment import ATARI_STARTS, LEGACY_MARGINS_CAVEAT, Environment
from offline_udrl.sources.parsing.raw_dataset import RawDataset

_NEW_MARGINS = Version("3.5")
_REFUSED = {
    r"antmaze-[\w-]+-v\d": "its terminals mark every step near the goal. Use dataset=minari-antmaze-umaze or a sibling",
    r"maze2d-[\w-]+-v\d": "it is one walk whose timeouts mark waypoints. Use dataset=minari-pointmaze-umaze instead",
    r"(D4RL/kitchen/|(minari-)?kitchen-)[\w-]+": (
        "its data pays for a finished task at every step and FrankaKitchen pays once, so returns differ"
    ),
    r"(D4RL/pointmaze/|minari-pointmaze-)\w+-dense(-v\d)?": (
        "its episodes end at the goal and pay until then, so the slowest have the highest returns. "
        "Use the sparse set of the same maze"
    ),
}


def refuse_unscorable(name: str) -> None:
    """`name` is a preset's, D4RL's or Minari's. This comes before any download."""
    for pattern, reason in _REFUSED.items():
        if re.fullmatch(pattern, name):
            raise UserError(f"{name} cannot be scored in Gymnasium: {reason}.")


def override_environment(raw: RawDataset, name: str) -> None:
    """Give one of Minari's D4RL sets the environment in which a return means what it means in the data."""
    if not name.startswith("D4RL/") or (env := raw.env) is None:
        return
    refuse_unscorable(name)
    if name.startswith("D4RL/pen/"):
        # The limit in the metadata was raised to 200, and the references were left as they were (Minari issue 303).
        raw.env, raw.collection_limit = dataclasses.replace(env, time_limit=100), 100
        raw.caveats.append("its reference returns are of 100 steps, so that limit replaces the one in its metadata")
    elif name.startswith("D4RL/pointmaze/"):
        # Each episode is truncated on reaching its goal, whereas the evaluation environment would go on paying there.
        columns = raw.columns
        columns["terminals"] = columns["episode_ends"] & (columns["rewards"].ravel() > 0)
        columns["timeouts"] = columns["episode_ends"] & ~columns["terminals"]
        raw.env, raw.reference = dataclasses.replace(env, kwargs=env.kwargs | {"continuing_task": False}), None
        raw.caveats.append("an episode ends at the goal, as in the data, so a mean return is a success rate")
    elif name.startswith("D4RL/antmaze/"):
        kwargs = env.kwargs | {"continuing_task": True, "reset_target": False}
        raw.env = dataclasses.replace(env, kwargs=kwargs, time_limit=raw.collection_limit or env.time_limit)
        raw.reference = None
        raw.caveats.append("a return counts the steps spent at the goal, as in the data, and is not D4RL's score")


def restore_physics(env: Environment | None, raw: RawDataset) -> Environment | None:
    """Return `env` with the contact margins of MuJoCo before 3.5, if `raw` requires such a version."""
    if env is None or not any(map(_requires_legacy_mujoco, raw.requirements)):
        return env
    if (legacy_env := env.with_legacy_margins()) != env and LEGACY_MARGINS_CAVEAT not in raw.caveats:
        raw.caveats.append(LEGACY_MARGINS_CAVEAT)
    return legacy_env


def _requires_legacy_mujoco(text: str) -> bool:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return False
    upper_bounds = [bound for bound in requirement.specifier if bound.operator in ("==", "~=", "<=", "<")]
    releases = [(bound.operator, Version(bound.version.removesuffix(".*"))) for bound in upper_bounds]
    is_bounded = any(
        version < _NEW_MARGINS or (operator, version) == ("<", _NEW_MARGINS) for operator, version in releases
    )
    return requirement.name == "mujoco" and is_bounded and str(_NEW_MARGINS) not in requirement.specifier


def randomize_atari(raw: RawDataset) -> None:
    """Add sticky actions and random starts to a deterministic Atari game, in which all episodes would be equal."""
    env = raw.env
    if env and str(env.entry_point).startswith("ale_py.") and not env.kwargs.get("repeat_action_probability", 0.25):
        # `AtariStarts` steps the emulator itself, so it must be the innermost wrapper.
        wrappers = ((ATARI_STARTS, dict[str, int]()), *env.wrappers)
        raw.env = dataclasses.replace(env, kwargs=env.kwargs | {"repeat_action_probability": 0.25}, wrappers=wrappers)
        raw.caveats.append(
            "it was recorded without sticky actions, and is scored with them (probability 0.25), after 1 to 30 no-ops "
            "and with FIRE pressed at the start of each life"
        )
