"""The JSON records of the store, as typed models, and how one is read and written."""

import json
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Eval
from offline_udrl.data.commands import CommandRule
from offline_udrl.data.dataset import Reference
from offline_udrl.envs.environment import Environment
from offline_udrl.store.migrations import FORMAT, get_format, migrate_record

Settings = dict[str, Any]  # JSON values by the name of a setting
Learning = Literal["offline", "online", "elsewhere"]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Record(Model):
    """One file. `record_type` selects its migrations."""

    record_type: ClassVar[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read `path`, in any released format.

        Raises:
            UserError: If the file is missing, damaged, incomplete, or from a later release.
        """
        try:
            content = json.loads(path.read_bytes())
            return cls.model_validate(migrate_record(cls.record_type, content, get_format(content, path)))
        except (ValidationError, KeyError, TypeError, FileNotFoundError) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"the record {path} is incomplete ({reason}). Restore it, or run again.") from error
        except ValueError as error:
            raise UserError(f"the record {path} is damaged ({error}). Delete it and run again.") from error

    @classmethod
    def read_optional(cls, path: Path) -> Self | None:
        """As `read`, but return None if there is no such file."""
        return cls.read(path) if path.exists() else None

    def write(self, path: Path) -> None:
        """Replace `path` atomically."""
        files.write(path, self._serialize())

    def write_if_changed(self, path: Path) -> None:
        """As `write`, but leave a file with the same content untouched."""
        if not path.exists() or path.read_bytes() != self._serialize():
            self.write(path)

    def _serialize(self) -> bytes:
        return json.dumps({"format": FORMAT, **self.model_dump()}, separators=(",", ":")).encode() + b"\n"


class DatasetRecord(Record):
    """A dataset's identity, and the returns and lengths of its complete episodes."""

    record_type = "dataset"

    name: str
    hash: str  # of the content, and of everything that was done to it
    changes: tuple[str, ...] = ()  # such as "delayed"
    env: Environment | None
    time_limit: int | None
    ablation: Settings = {}
    env_code: str | None = None  # a hash of the environment's code at the latest request
    other_env_codes: dict[str, str] = {}  # the same for each `eval.env`, by its id
    d4rl: str | None = None
    rule: str = ""  # how the episode boundaries were found
    caveats: tuple[str, ...] = ()
    steps: int | None = None
    withheld: float | None = None  # the best return that an ablation left out
    reference: Reference | None = None
    returns: list[float] = []
    lengths: list[int] = []
    created: float = Field(default_factory=time.time)

    @property
    def identity(self) -> str:
        """A hash of all that a run depends on. The name is not part of it."""
        return files.hash_json(self.model_dump(include={"hash", "env", "time_limit", "ablation"}))

    def get_env_code(self, settings: Eval) -> str | None:
        """Return the latest hash of the code of the environment that `settings` score in."""
        return self.other_env_codes.get(settings.env) if settings.env else self.env_code

    def with_env_code(self, settings: Eval, env_code: str | None) -> Self:
        """Return the record for which `get_env_code(settings)` is `env_code`."""
        if settings.env:
            return self.model_copy(update={"other_env_codes": self.other_env_codes | {settings.env: env_code}})
        return self.model_copy(update={"env_code": env_code})


class VariantRecord(Record):
    """One method with resolved settings, under one version of the code."""

    record_type = "config"

    name: str
    method: Settings  # the fields, the name of the class and, if the class is the user's, the hash `code`
    train: Settings
    online: Settings | None = None
    training_code: str | None = None  # a hash of this package's code for training
    external_scores: str | None = None  # for policies that were trained elsewhere, a hash of their scores
    code_parts: dict[str, str] = {}  # what `method["code"]` is made of, to say what changed
    budget_factor: float | None = None  # `method.budget` over its default, or None if `train.updates` was given
    created: float = Field(default_factory=time.time)

    @property
    def learning(self) -> Learning:
        return "online" if self.online else "elsewhere" if self.external_scores else "offline"

    @property
    def identity(self) -> str:
        """A hash of all that the policies depend on, beside the dataset. The name is not part of it."""
        return files.hash_json([self.method, self.train, self.online, self.training_code, self.external_scores])

    @property
    def settings_key(self) -> str:
        """A hash that variants share if they differ only in this package's code. Its layout is that of format 2."""
        return files.hash_json(
            {"method": self.method | {"name": self.name}, "train": self.train, "online": self.online}
        )


class ScoringCode(Model):
    """Hashes of the code that a stored policy's score depends on. Format 1 recorded none."""

    suite: str | None = None
    env: str | None = None
    method: str | None = None  # only if the user's class was edited after training


class RequestRecord(Record):
    """The latest request for some settings. Reports show the version of the code that it names."""

    record_type = "request"

    variant: str  # the name of the variant's directory
    settings: Eval
    code: ScoringCode
    seeds: tuple[int, ...]


class Trial(Model):
    settings: Settings
    scores: list[float | None]  # for each seed, None where it failed


class SearchRecord(Record):
    """The trials of the search that a variant's settings won."""

    record_type = "search"

    space: Settings = {}  # the declared range of each setting. Formats 1 and 2 have none
    trials: list[Trial]
    best: int
    seeds: tuple[int, ...]
    datasets: list[tuple[str, Settings]]  # the name and the ablation of each dataset that the trials used
    scale: str
    rollouts: int
    used: bool  # whether the variant's own dataset is among `datasets`
    created: float = Field(default_factory=time.time)


class RunRecord(Record):
    """A seed whose training has finished."""

    record_type = "run"

    policy: str | None = None  # the SHA-256 of the policy's file
    curve: list[list[int | float]] = []  # rows of the update count, the training loss and any held-out loss
    metrics: list[tuple[int, str, float]] = []  # rows of the update count, a name and a value. A stage's are STAGE/NAME
    stage_updates: dict[str, int] = {}  # the updates of each stage that was trained first
    log: list[Settings] = []  # a row for each iteration of an online run
    effective_sample_size: int | None = None
    precision: str | None = None
    device: str | None = None
    seconds: float | None = None
    versions: dict[str, str] = {}
    commit: str | None = None
    package_commit: str | None = None


class Episodes(Model):
    """Columns with a row for each evaluation episode."""

    role: list[str]
    commanded_return: list[float | None]
    commanded_horizon: list[int | None]
    episode: list[int]
    achieved_return: list[float]
    length: list[int]
    success: list[bool | None]
    reset_seed: list[int]


class EvaluationRecord(Record):
    """One policy's episodes under one set of evaluation settings and one version of the code."""

    record_type = "evaluation"

    settings: Eval
    code: ScoringCode
    env: Environment | None = None  # where it was scored, if `settings` change the dataset's environment
    simulator: str | None
    sampled: bool | None  # None for a policy that was trained elsewhere
    command_rule: CommandRule
    seconds: float | None = None
    episodes: Episodes
    curve: list[tuple[int, list[float]]] = []  # an update count, and the headline's returns for that snapshot


class FailureRecord(Record):
    record_type = "failure"

    reason: str
    traceback: str = ""


class UnavailableRecord(Record):
    """The datasets that the latest sweep could not load, so that their rows show as missing until the next."""

    record_type = "unavailable"

    reasons: dict[str, str]


class ManifestRecord(Record):
    """The report's files that we wrote, each with the SHA-256 of the contents that we may have left there."""

    record_type = "manifest"

    files: dict[str, list[str]]
