"""What a user can set. Each class is one section of the command line, and one argument of the Python API."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, JsonValue

from offline_udrl.core.validation import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Number,
    Positive,
    SmallCount,
    UnitInterval,
    ValidatedSettings,
    Width,
    validate_setting,
)

DEFAULT_DATASET = "cartpole-mixed"
FIRST_TUNING_SEED = 1_000_000  # the training seeds from here on are kept for tuning, and are never reported

Location = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | Path) else v)]
_SeedList = Annotated[tuple[Annotated[Natural, Field(lt=FIRST_TUNING_SEED)], ...], Field(min_length=1, max_length=1000)]
Numbers = Annotated[
    tuple[Number, ...],
    Field(min_length=1, max_length=1000),
    BeforeValidator(lambda v: [v] if isinstance(v, int | float) else v),
]
Keys = Annotated[
    tuple[str, ...], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str | int) else v)
]


def _to_json(value: Any) -> Any:
    """Return `value` as a record will store it, with tuples and NumPy arrays as lists."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError) as error:
        raise ValueError("input should hold only numbers, text, lists and dicts") from error


@dataclass(frozen=True, kw_only=True)
class Source(ValidatedSettings):
    """Where a dataset is and how to read it."""

    section: ClassVar[str] = "dataset."

    source: Location = DEFAULT_DATASET
    """A preset, a Minari id or directory, a file, or a directory of episodes."""
    name: str | None = None
    """The name that tables show."""
    env: str | None = None
    """A Gymnasium id, or your_module:Name-v0."""
    env_kwargs: dict[str, Any] | None = None
    """The environment's arguments, such as {is_slippery:false}."""
    time_limit: Count | None = None
    """The time limit, if not the environment's own."""
    columns: dict[str, Keys] | None = None
    """Your names for the roles, such as {observations:[x,y],actions:u,rewards:r,steps:t}."""
    ends: Literal["auto", "ids", "flags", "timeouts", "jumps", "files", "limit"] = "auto"
    """What ends an episode: auto, ids, flags, timeouts (not terminals), jumps, files or limit (a count of steps)."""
    unflagged_ends: Literal["auto", "terminal", "cut"] = "auto"
    """What an early end with no flag is: auto, terminal (the task ended) or cut (the log was interrupted)."""
    rows: Literal["auto", "steps", "lagged", "closing", "reset", "late"] = "auto"
    """What a row is: auto, steps, lagged (holds the action that led to it), closing, reset or late."""
    time_axis: Literal[0, 1] | None = None
    """In arrays with two leading axes: 0 for [time, environments], 1 for [episodes, time]."""
    image_size: Annotated[int, Field(ge=32, le=1024)] = 84
    """A longer side of an image is shrunk to this."""
    unit_actions: bool | None = None
    """True if actions are stored in [-1, 1] whatever their bounds; by default it is tested."""
    other_dynamics: bool = False
    """Score in this environment although it did not make the data."""
    reference: tuple[Number, Number] | str | None = None
    """Returns that score 0 and 100: [min,max], or a D4RL task such as hopper."""
    delayed_reward: bool = False
    """Pay each return at the last step, in the data and the environment."""
    mix: Locations = ()
    """Further sources, read with the same settings and joined to this one."""
    drop_best: Annotated[UnitInterval, Field(lt=1)] = 0.0
    """Leave out this fraction of the episodes, the best ones."""
    fraction: Fraction = 1.0
    """Keep a random fraction of the episodes."""
    mirror: str | None = None
    """Download from this address."""


@dataclass(frozen=True, kw_only=True)
class Train(ValidatedSettings):
    """The network and budget that all methods share. `None` leaves the choice to the data or to the method."""

    section: ClassVar[str] = "train."

    updates: Count | None = None
    """Updates for each seed. The default grows with the data, and is multiplied by method.budget."""
    batch_size: SmallCount | None = None
    """By default the method's: 256, or 64 for dt; a quarter of that for images."""
    learning_rate: Positive | None = None
    """By default the method's."""
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=32)] = (256, 256)
    """The widths of the hidden layers."""
    frames: Annotated[Count, Field(le=32)] | None = None
    """How many of the latest images a policy sees; by default 4, or 1 if they are stacks already."""
    gaussian: bool = False
    """A Gaussian likelihood for continuous actions, in place of squared error."""
    holdout: Annotated[UnitInterval, Field(le=0.5)] = 0.02
    """The fraction of episodes kept back for the held-out loss."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Auto (bf16 where the hardware has it), fp32 or bf16."""


@dataclass(frozen=True, kw_only=True)
class Eval(ValidatedSettings):
    """How a policy is scored."""

    section: ClassVar[str] = "eval."

    episodes: SmallCount = 10
    """Episodes for each seed and command."""
    sweep: bool = True
    """False scores only the headline command."""
    commands: Numbers | None = None
    """Commanded returns, in place of the automatic sweep."""
    horizons: Annotated[tuple[Count, ...], Field(min_length=1, max_length=100)] | Literal["auto"] | None = None
    """Add a return x horizon grid: a list of horizons, or auto."""
    tune_episodes: Annotated[Natural, Field(le=100_000)] = 2
    """Separate episodes for each seed and command, which choose the tuned command."""
    checkpoints: Annotated[Natural, Field(le=100)] = 0
    """Also score this many times during training, for a curve of score against updates."""
    greedy: bool = True
    """False samples actions."""
    guidance: NonNegative | None = None
    """Replaces method.guidance, for the methods that have it, with no retraining."""
    goal: Numbers | None = None
    """The observation to reach, for a goal method in an environment that gives none."""
    seed: Natural = 0
    """Chooses the start states."""
    env: Annotated[str, Field(min_length=1)] | None = None
    """Score in this environment, not the dataset's: a Gymnasium id, or your_module:Name-v0."""
    env_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(_to_json)] | None = field(default=None, hash=False)
    """Score with these arguments of the environment, such as {g:5}."""

    @property
    def changes_environment(self) -> bool:
        """Whether policies are scored in another environment than the dataset's, or with other arguments."""
        return bool(self.env or self.env_kwargs)


@dataclass(frozen=True, kw_only=True)
class Compute(ValidatedSettings):
    """How the machine is used. None of it is part of a run's identity."""

    section: ClassVar[str] = "compute."

    workers: Annotated[Count, Field(le=1024)] | None = None
    """Processes; by default one for each core. 1 stays in this process."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Where to train: auto (a GPU if there is one), cpu, cuda or cuda:1."""
    checkpoint_seconds: Positive = 60.0
    """The time between checkpoints."""
    tensorboard: bool = False
    """Log losses and metrics to OUT/tensorboard."""
    on_metrics: Callable[[dict[str, Any]], Any] | None = None
    """A function, such as wandb.log, that gets each point of the losses and metrics as a dict."""


@dataclass(frozen=True, kw_only=True)
class Style(ValidatedSettings):
    """What the tables and figures show."""

    section: ClassVar[str] = "report."

    command: Literal["data", "tuned", "oracle"] = "data"
    """The table's command: data (fixed from the data), tuned or oracle."""
    error: Literal["std", "ci"] = "std"
    """The error bar over seeds: std, or ci for a 95% t-interval."""
    normalise: bool = True
    """Normalise scores where a dataset has reference returns."""
    published: bool = True
    """CORL's scores beside ours, on D4RL's own datasets."""
    timings: bool = False
    """Training time beside each score."""
    superseded: bool = False
    """Also show the results that later code has replaced."""
    methods: tuple[str, ...] = ()
    """Show only these, in this order: names, or patterns of labels such as 'rwr*0.03*'."""
    datasets: tuple[str, ...] = ()
    """The same for datasets."""
    labels: dict[str, Annotated[str, Field(min_length=1)]] | None = None
    """What to call methods and datasets, by name or by a pattern of one label, such as {udrl:Ours}."""
    include: Locations = ()
    """Further output directories to report together with this one."""
    against: str | None = None
    """Draw the score against this swept setting, such as dataset.fraction."""
    mplstyle: Location | None = None
    """A Matplotlib style sheet: a file, or the name of one of Matplotlib's."""
    width: Annotated[Number, Field(ge=1.5, le=30)] | None = None
    """The width of every figure in inches. By default a column's for one panel, and a page's for more."""
    height: Annotated[Number, Field(ge=1, le=30)] | None = None
    """The height of each row of panels, in inches."""
    colors: dict[str, str] | None = None
    """Colours by method, such as {udrl:navy,bc:'#999999'}."""


@dataclass(frozen=True, kw_only=True)
class Tune(ValidatedSettings):
    """The budget of a search, which is the same for every method."""

    section: ClassVar[str] = "tune."

    trials: Annotated[Count, Field(le=10_000)] = 20
    """Trials for each method. The first is the method as it stands."""
    seeds: Annotated[Count, Field(le=100)] = 2
    """Training seeds for each trial, which the reported runs never use."""
    datasets: tuple[str, ...] = ()
    """Tune on these alone, and report the others apart."""


def parse_seeds(seeds: Any) -> tuple[int, ...]:
    """Return the training seeds that `seeds` names: 0, 1 and so on for a count, or the sorted items of a list."""
    if isinstance(seeds, list | tuple | range):
        return tuple(sorted(set(validate_setting("seeds", tuple(seeds), _SeedList))))
    return tuple(range(validate_setting("seeds", seeds, Annotated[Count, Field(le=1000)])))
