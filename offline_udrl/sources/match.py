"""Putting a dataset into its environment's spaces, or saying how the two differ."""

import dataclasses
import math

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset
from offline_udrl.data.spaces import Actions, ObservationField, ObservationSpec

_REMEDY = "Set dataset.env to the environment that made the data."


def match_environment(data: Dataset) -> Dataset:
    """The dataset in its environment's own spaces: real action bounds, and categories where it has them."""
    if data.info.env is None:
        return data
    with data.info.env.make() as env:
        env_spec, actions = ObservationSpec.of(env.observation_space), Actions.of(env.action_space, data.actions)
    name, env_id, logged = data.info.name, data.info.env.id, data.info.actions
    data = _match_observations(data, env_spec)
    values = data.actions
    if actions.sizes == values.shape[1:] != (1,) and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)[:, None] + actions.starts[0]  # they are one-hot
    if not actions.admits(values):
        raise UserError(f"{name} has {logged} but {env_id} takes {actions}. {_REMEDY}")
    # The environment decides what an action is, however it was stored.
    values = values.astype(np.int64 if actions.discrete else np.float32, copy=False)
    return dataclasses.replace(data, actions=values).with_info(actions=actions)


def _match_observations(data: Dataset, env_spec: ObservationSpec) -> Dataset:
    assert data.info.env
    data_spec = data.info.layout
    if [part.key for part in data_spec.parts] == [()] and not data_spec.parts[0].sizes and not env_spec.images:
        if data_spec.width == env_spec.width:
            return data.with_info(layout=env_spec)
        if data_spec.width == sum(math.prod(part.shape) for part in env_spec.parts):  # each category is one number
            data_spec = ObservationSpec(tuple(ObservationField(part.key, part.shape) for part in env_spec.parts))
        elif (
            len(env_spec.parts) == 1
            and data_spec.width > env_spec.width
            and not data.observations[:, env_spec.width :].any()
        ):
            # D4RL's Ant has 84 contact columns that are always zero, and that Ant-v4 does not give.
            arrays = {name: getattr(data, name)[:, : env_spec.width] for name in ("observations", "final_observations")}
            return dataclasses.replace(data, **arrays).with_info(layout=env_spec)

    counterparts = {part.key: part for part in env_spec.parts}
    mismatch = UserError(f"{data.info.name} has {data_spec} but {data.info.env.id} gives {env_spec}. {_REMEDY}")
    for part in data_spec.parts:
        other = counterparts.get(part.key)
        if other is None or math.prod(other.shape) != math.prod(part.shape) or part.sizes not in ((), other.sizes):
            raise mismatch
    # An image may be stored with its channels elsewhere, or already shrunk, as long as it gives the same frame.
    shapes = {image.key: image.shape for image in env_spec.images}
    images = tuple(
        dataclasses.replace(image, shape=shapes[image.key]) for image in data_spec.images if image.key in shapes
    )
    if [image.frame_shape for image in images] != [image.frame_shape for image in data_spec.images]:
        raise mismatch
    # The parts take the environment's order, so that a policy's input is what `gymnasium.spaces.flatten` gives.
    stored_parts = {part.key: part for part in data_spec.parts}
    layout = ObservationSpec(
        tuple(part for part in env_spec.parts if part.key in stored_parts), env_spec.left_out, images
    )
    if layout.columns == data_spec.columns:
        return data.with_info(layout=layout)

    def convert_observations(values: np.ndarray) -> np.ndarray:
        """A flat file holds a category as one number, which becomes one-hot here."""
        is_known = ~np.isnan(values[:, 0])
        converted = np.full((len(values), layout.width), np.nan, values.dtype)
        for env_part in layout.parts:
            data_part = stored_parts[env_part.key]
            block = values[is_known, data_spec.columns[data_part.name]]
            converted[is_known, layout.columns[env_part.name]] = (
                block if data_part.sizes or not len(block) else env_part.flatten(block)
            )
        return np.hstack([converted, values[:, data_spec.width :]]) if images else converted

    arrays = {
        "observations": convert_observations(data.observations),
        "final_observations": convert_observations(data.final_observations),
    }
    return dataclasses.replace(data, **arrays).with_info(layout=layout)
