"""The settings of `udrl online`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from offline_udrl.core.settings import Location
from offline_udrl.core.validation import Count, Natural, Positive, SmallCount, UnitInterval, ValidatedSettings


@dataclass(frozen=True, kw_only=True)
class Online(ValidatedSettings):
    """How online UDRL collects episodes, and which it keeps."""

    section: ClassVar[str] = "online."

    env: str | None = None
    """A Gymnasium id. By default the dataset's, or CartPole-v1."""
    env_kwargs: dict[str, Any] | None = None
    time_limit: Count | None = None
    collection_limit: Count | None = None
    """A shorter time limit for collection alone."""
    delayed_reward: bool = False
    """Pay the whole return at the last step."""
    steps: Count = 300_000
    """Environment steps for each seed."""
    warmup: SmallCount = 50
    """Episodes that first fill the buffer."""
    buffer: SmallCount = 50
    """Episodes kept: the best, or the latest for a goal method."""
    forget: Natural = 0
    """Also drop this many of the oldest in each iteration, so that lucky ones do not stay."""
    best: SmallCount = 10
    """Episodes from which exploratory commands are drawn."""
    episodes: SmallCount = 16
    """Episodes collected in each iteration."""
    updates: Count = 30
    """Updates in each iteration."""
    return_scale: Positive | None = None
    """What a commanded return is multiplied by; by default 1 / a random full-length episode's."""
    horizon_scale: Positive | None = None
    """What a commanded horizon is multiplied by; by default 1 / the time limit."""
    temperature: Positive = 1.0
    """The sampling temperature at the last step, reached linearly from 1. Below 1, the policy sharpens."""
    commit: UnitInterval = 0.0
    """The chance at each step that an episode keeps its sampling noise from then on."""
    noise: UnitInterval = 0.2
    """The noise that explores with a continuous policy that is not Gaussian."""
    policy: Location | None = None
    """A stored policy to go on from."""
    save_replay: bool = False
    """Keep every episode as a Minari dataset in each seed's directory."""
