"""Stored policies and unfinished runs: plain data and tensors, so that opening one never runs code."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.user_code import describe_exception
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.start_states import StartStateIndex
from offline_udrl.methods.base import Method
from offline_udrl.methods.serialization import deserialize_method, serialize_fields, serialize_method
from offline_udrl.policies.agent import Agent
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.randomness import seed_global_generators
from offline_udrl.policies.spec import PolicySpec
from offline_udrl.store.migrations import FORMAT, get_format, migrate_policy
from offline_udrl.store.run import find_policy_file


class DamagedCheckpointError(UserError):
    pass


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write tensors and plain data to `path` atomically, with the format's version."""
    torch.save({"format": FORMAT, **content}, buffer := io.BytesIO())
    files.write(path, buffer.getvalue())


def read_tensors(path: Path) -> dict[str, Any]:
    """Read what `write_tensors` wrote, after verifying its checksums."""
    if not path.is_file():
        raise UserError(f"there is no stored policy at {path}. Give a seed's directory or its policy.pt.")
    stored = path.read_bytes()
    try:
        # The file is a zip archive with a checksum for each tensor, which torch writes but does not check.
        if damaged_name := zipfile.ZipFile(io.BytesIO(stored)).testzip():
            raise zipfile.BadZipFile(damaged_name)
        content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except Exception as error:  # each type of damage raises an error of its own
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds more than tensors and plain data. `udrl run` trains it again."
        ) from error
    get_format(content, path)
    return dict(content)


def save_policy(
    path: Path, policy: Policy, profile: ReturnStatistics, stored_method: dict[str, Any] | None = None
) -> None:
    """Write `policy`, and the returns that its commands are chosen from, to `path`.

    `stored_method` is what `serialize_method` gave in the user's own process, since a worker lacks a script's source.
    """
    assert isinstance(policy.method, Method)
    content = {
        "method": json.dumps(stored_method or serialize_method(policy.method, serialize_fields(policy.method))),
        "design": json.dumps(dataclasses.asdict(policy.design)),
        "weights": policy.state_dict(),
        "returns": torch.tensor(profile.returns),
        "withheld": profile.withheld,
        "lengths": torch.tensor(profile.lengths),
    }
    if profile.start_states:
        content["start_states"] = {name: torch.tensor(array) for name, array in vars(profile.start_states).items()}
    write_tensors(path, content)


def load_policy(path: str | Path, *, greedy: bool = True, method: Method | None = None) -> Agent:
    """Open a stored policy.

    Args:
        path: A `policy.pt`, or the directory that holds it.
        greedy: Whether to take the likeliest action, in place of a sample.
        method: The method that trained it. It is needed only if a field held something with no name, such as a lambda.

    Returns:
        An agent with `reset` and `act`.
    """
    content = read_tensors(path := find_policy_file(Path(path).expanduser()))
    content = migrate_policy(content, content["format"])
    method = method or deserialize_method(json.loads(content["method"]))
    with seed_global_generators(0):
        policy = Policy(method, TypeAdapter(PolicySpec).validate_python(json.loads(content["design"])))
    try:
        policy.load_state_dict(content["weights"])
    except RuntimeError as error:
        reason = " ".join(describe_exception(error).split())
        raise UserError(f"{type(method).__name__} no longer builds the network in {path}: {reason}") from error
    arrays = {name: tensor.numpy() for name, tensor in content.get("start_states", {}).items()}
    start_states = StartStateIndex(**arrays) if arrays else None
    profile = ReturnStatistics(
        content["returns"].numpy(), content["lengths"].numpy(), content.get("withheld"), start_states
    )
    return Agent(policy.eval(), profile, greedy=greedy)
