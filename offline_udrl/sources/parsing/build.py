"""The one validator: any reader's columns become a `Dataset` here, or are refused with the reason."""

import dataclasses
import hashlib
import math
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import ARRAYS, Dataset, Info, ValidationOptions
from offline_udrl.data.spaces import MAX_COLUMNS, Actions, ObservationField, ObservationSpec
from offline_udrl.envs.environment import INFO_ACTION_MASK, Environment
from offline_udrl.sources.parsing.column_mapping import describe_columns
from offline_udrl.sources.parsing.endings import label_endings
from offline_udrl.sources.parsing.episode_boundaries import find_episode_ends
from offline_udrl.sources.parsing.padding import apply_row_setting, exclude_padding, find_placeholder_rows
from offline_udrl.sources.parsing.raw_dataset import RawDataset, check_memory
from offline_udrl.sources.parsing.rows import Rows, require_equal_row_counts, split_chunks


def build_dataset(raw: RawDataset, user_env: Environment | None) -> Dataset:
    """Validate `raw` and split it into episodes. `user_env` overrides the environment that the file names."""
    source, env = raw.source, user_env or raw.env
    limit = source.time_limit or raw.collection_limit or (env.time_limit if env else None)
    require_equal_row_counts(raw.columns)
    raw.columns = raw.frames.extract_images(raw.columns)
    info = _describe_dataset(raw, user_env)
    frames = [raw.frames.writers[image.key].finish() for image in info.layout.images]
    check_memory(raw.columns["actions"].shape[0], info.layout.width + math.prod(raw.columns["actions"].shape[1:]))

    rows = Rows(raw, info.layout.numbered)
    if raw.keys:  # Minari stores whole episodes and nothing else
        exclude_padding(rows)
    rows.normalize_flags()
    apply_row_setting(rows)
    _require_finite("observations", rows["observations"])
    data = _split_episodes(rows, limit, info)
    data = dataclasses.replace(data, frames=tuple(array for array, _ in frames))
    if "action_masks" in rows.columns and "action_mask" not in info.layout.columns:
        data = _append_action_masks(data, rows["action_masks"])
    data = _apply_row_convention(data, rows, limit)
    for role in ("actions", "rewards"):
        _require_finite(role, getattr(data, role))
    data = _assign_action_space(data, raw)
    if "action_masks" in rows.columns:
        _require_allowed_actions(data, rows.get_name("action_masks"))

    digest = hashlib.sha256(b"".join(frame_digest for _, frame_digest in frames))
    for name in ARRAYS:
        digest.update(str(getattr(data, name).shape).encode())
        digest.update(np.ascontiguousarray(getattr(data, name)).data)
    return data.with_info(hash=digest.hexdigest(), changes=())


def _describe_dataset(raw: RawDataset, user_env: Environment | None) -> Info:
    """Return what is known of the dataset before its rows are read."""
    source, spec, env = raw.source, _build_observation_spec(raw), user_env or raw.env
    time_limit = source.time_limit or (env.time_limit if env else None)
    env = env and dataclasses.replace(env, time_limit=time_limit)
    # Reference returns belong to the file's own task, so they do not follow the data into another.
    is_same_task = not env or not raw.env or dataclasses.replace(env, entry_point=raw.env.entry_point) == raw.env
    notes = [f"the text observation {name!r} is left out" for name in spec.left_out]
    if "rewards" not in raw.columns:
        notes.append(f"it has no rewards, so only methods such as BC learn. {describe_columns(raw.keys, 'rewards')}")
    options = ValidationOptions(
        is_env_from_file=user_env is None,
        may_lag=source.rows != "steps",
        may_hide_timeouts="timeouts" not in raw.columns and not source.time_limit,
        infers_terminals=not raw.columns.keys() & {"terminals", "dones", "not_terminals"}
        and source.unflagged_ends == "auto",
        splits_at_jumps=source.ends == "jumps",
        trusts_ends=source.ends != "auto" or "next_observations" in raw.columns,
        requirements=raw.requirements,
    )
    return Info(
        name=raw.name or "arrays",
        format=raw.format,
        notes=tuple(notes),
        caveats=tuple(raw.caveats),
        layout=spec,
        actions=Actions(()),
        env=env,
        time_limit=time_limit,
        reference=raw.reference if is_same_task else None,
        rewarded="rewards" in raw.columns,
        validation_options=options,
    )


def _split_episodes(rows: Rows, limit: int | None, info: Info) -> Dataset:
    ends, rule = find_episode_ends(rows, limit)
    lengths, endings, data_limit = label_endings(rows, ends, limit)
    final_index = rows["final_index"][np.cumsum(lengths) - 1]
    final_observations = np.full((len(lengths), rows["observations"].shape[1]), np.nan, rows["observations"].dtype)
    final_observations[final_index >= 0] = rows.final_observations[final_index[final_index >= 0]]
    arrays: dict[str, Any] = {role: rows[role] for role in ("observations", "actions", "rewards")}
    data = Dataset(**arrays, lengths=lengths, endings=endings, final_observations=final_observations, info=info)
    return data.with_info(rule=rule, time_limit=info.time_limit or data_limit, excluded_rows=dict(+rows.excluded_rows))


def _apply_row_convention(data: Dataset, rows: Rows, limit: int | None) -> Dataset:
    """Apply `dataset.rows=lagged` or `closing`, which the user, the layout or the placeholders may say."""
    convention, is_certain, options = str(rows.source.rows), True, data.info.validation_options
    if convention == "auto":
        is_marked = {"episode_starts", "episode_ends"} <= rows.columns.keys()
        convention, is_certain = find_placeholder_rows(data, limit, is_marked=is_marked)
    if not is_certain:
        question = (
            f"each episode's {'first' if convention == 'lagged' else 'last'} row has the action 0 and the reward 0. If "
            f"those are placeholders, set dataset.rows={convention}. If they are real, set dataset.rows=steps."
        )
        if convention != "lagged" or not data.info.env:
            raise UserError(question)
        return data.with_info(validation_options=dataclasses.replace(options, lag_question=question))
    if convention not in ("lagged", "closing"):
        return data
    is_lagged, time_limit = convention == "lagged", data.info.time_limit
    return data.without_last_rows(actions_lag=is_lagged, rewards_lag=is_lagged).with_info(
        time_limit=time_limit - 1 if time_limit and not limit else time_limit,
        validation_options=dataclasses.replace(options, may_lag=options.may_lag and not is_lagged),
    )


def _build_observation_spec(raw: RawDataset) -> ObservationSpec:
    """Return the spec that the file declares or, with none, that of its columns in the sorted order of their keys."""
    fields, writers = raw.columns["observations"], raw.frames.writers
    keys = sorted(fields, key=lambda key: [(isinstance(name, str), name) for name in key])
    images = tuple(writers[key].image for key in keys if key in writers)
    if (spec := raw.observation_spec) is None:
        text_keys = [key for key in keys if _is_text(fields[key])]
        parts = (
            ObservationField(key, tuple(fields[key].shape[1:])) for key in keys if key not in (*text_keys, *writers)
        )
        return ObservationSpec(tuple(parts), tuple("/".join(map(str, key)) for key in text_keys), images)
    if {(image.key, image.shape) for image in images} != {(image.key, image.shape) for image in spec.images}:
        raise UserError(f"the observations are not those that the metadata declares, {spec}.")
    return dataclasses.replace(spec, images=images)


def _is_text(column: Any) -> bool:
    return bool(column.dtype.kind in "SU" or (column.dtype.metadata or {}).get("vlen") in (str, bytes))


def _append_action_masks(data: Dataset, masks: np.ndarray) -> Dataset:
    """Make `masks` a field of the observation, as the wrapper `InfoActionMask` does in the environment."""
    spec, env = data.info.layout, data.info.env

    def nest[Field: Any](field: Field) -> Field:
        is_dict_entry = field.key and isinstance(field.key[0], str)
        return field if is_dict_entry else dataclasses.replace(field, key=("observation", *field.key))

    def insert_columns(observations: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.hstack(
            [observations[:, : spec.width], columns, observations[:, spec.width :]], dtype=observations.dtype
        )

    parts = (*map(nest, spec.parts), ObservationField(("action_mask",), masks.shape[1:]))
    final_masks = np.where(np.isnan(data.final_observations[:, :1]), np.nan, np.ones(masks.shape[1]))
    data = dataclasses.replace(
        data,
        observations=insert_columns(data.observations, masks),
        final_observations=insert_columns(data.final_observations, final_masks),
    )
    return data.with_info(
        layout=ObservationSpec(parts, spec.left_out, tuple(map(nest, spec.images))),
        env=env and dataclasses.replace(env, wrappers=(*env.wrappers, (INFO_ACTION_MASK, {}))),
    )


def _require_allowed_actions(data: Dataset, name: str) -> None:
    masks, actions = data.observations[:, data.info.layout.columns["action_mask"]], data.actions
    is_usable = (
        data.info.actions.discrete and actions.shape[1] == 1 and 0 <= actions.min() <= actions.max() < masks.shape[1]
    )
    if not (is_usable and np.take_along_axis(masks, actions, axis=1).all()):
        raise UserError(
            f"the column {name} does not allow all of the logged actions. Log the mask that came with each "
            f"observation, or set 'dataset.columns={{ignore:{name}}}'."
        )


def _require_finite(role: str, values: np.ndarray) -> None:
    for chunk in split_chunks(len(values), math.prod(values.shape[1:])):
        if not (is_finite := np.isfinite(values[chunk])).all():
            row = chunk.start + int(np.argwhere(~is_finite)[0, 0])
            raise UserError(
                f"the {role} hold NaN or infinity, first in row {row:,}, which may be an empty cell. "
                "Remove or repair that episode."
            )


def _assign_action_space(data: Dataset, raw: RawDataset) -> Dataset:
    """With no declared space, the values suggest one. An environment, if there is one, decides later."""
    actions = data.actions
    if raw.action_space is not None:
        space = Actions.of(raw.action_space, actions)
    elif _has_discrete_values(actions) if raw.layout.is_discrete is None else raw.layout.is_discrete:
        shape = actions.shape[1:] if actions.shape[1] > 1 else ()
        space = Actions(shape, sizes=(1,)).expand_to_cover(actions.astype(np.int64, copy=False))
    else:
        space = Actions(actions.shape[1:]).expand_to_cover(actions)
    if not space.admits(actions):
        raise UserError(f"the actions do not fit the space that the metadata declares, {space}.")
    actions = actions.astype(np.int64 if space.discrete else np.float32, order="C", copy=False)
    return dataclasses.replace(data, actions=actions).with_info(actions=space)


def _has_discrete_values(actions: np.ndarray) -> bool:
    """Integers are discrete, unless they are too many. Those stored as floats must also be few, and not all equal."""
    span = actions.max(axis=0).astype(float) - np.minimum(actions.min(axis=0), 0) + 1
    if actions.dtype.kind != "f":
        return bool(span.sum() <= MAX_COLUMNS)
    has_few_values = actions.shape[1] == 1 and span[0] <= 32 and actions.min() < actions.max()
    return bool(has_few_values and not (actions[:1000] % 1).any() and np.array_equal(actions, actions.round()))
