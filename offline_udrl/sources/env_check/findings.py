"""The state of an environment check: the dataset as it is read so far, and the result of each part."""

import importlib.metadata
from collections.abc import Callable
from typing import Any, NoReturn

from packaging.requirements import InvalidRequirement, Requirement

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset
from offline_udrl.envs.environment import Environment


class Findings:
    """`results` has "passed", "failed" or "not checked" for each part that applies to `data`."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.options = data, data.info.validation_options
        parts = ["start states", "steps", *(["rewards"] if data.info.rewarded else []), "episode ends"]
        self.results = dict.fromkeys(parts, "not checked")

    @property
    def environment(self) -> Environment:
        assert self.data.info.env
        return self.data.info.env

    def record(self, part: str, failure: str | None = None) -> None:
        """Record that `part` passed or, with a `failure` that still lets the data be scored, that it failed."""
        if failure:
            self.data = self.data.with_caveat(failure)
        self.results[part] = "failed" if failure or self.results.get(part) == "failed" else "passed"

    def refuse(self, cause: str) -> NoReturn:
        """Raise `UserError` for a failure that would make the scores wrong."""
        raise UserError(
            f"{self.data.info.name} does not fit {self.environment.id}: {cause}{self.describe_requirements()}. "
            "To score in other dynamics on purpose, set dataset.other_dynamics=true."
        )

    def describe_requirements(self) -> str:
        """Name the packages that the dataset requires and that are not installed in those versions."""
        unmet = []
        for text in self.options.requirements:
            try:
                if (version := importlib.metadata.version(Requirement(text).name)) not in Requirement(text).specifier:
                    unmet.append(f"{text}, and {version} is installed")
            except (InvalidRequirement, importlib.metadata.PackageNotFoundError):
                unmet.append(f"{text}, which is not installed")
        return f" (it asks for {'; '.join(unmet)})" if unmet else ""


def try_call[T](function: Callable[..., T], *arguments: Any) -> T | None:
    """Return `function(*arguments)`, or None if it raises. An environment may reject a state that it did not reach."""
    try:
        return function(*arguments)
    except (Exception, SystemExit):
        return None
