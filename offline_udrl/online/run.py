"""`udrl online`: a job whose seeds learn by interaction. It is stored, resumed and reported as any other job is."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Compute, Eval, Style, Train, parse_seeds
from offline_udrl.data.dataset import ARRAYS, Dataset, Info
from offline_udrl.data.spaces import ObservationSpec
from offline_udrl.envs.environment import DELAYED_REWARD, Environment
from offline_udrl.experiment.api import compare_jobs, require_types
from offline_udrl.experiment.jobs import Job, TrainingLoop
from offline_udrl.methods.base import Method
from offline_udrl.methods.imitation import Imitation
from offline_udrl.methods.serialization import serialize_value
from offline_udrl.methods.udrl import UDRL
from offline_udrl.online.loop import Loop
from offline_udrl.online.settings import Online
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.randomness import seed_global_generators
from offline_udrl.report.results import Results
from offline_udrl.sources.collection.collect import action_space
from offline_udrl.sources.load import prepare
from offline_udrl.store.records import VariantRecord
from offline_udrl.store.run import Run
from offline_udrl.training.checkpoints import load_policy


@dataclass(frozen=True, kw_only=True)
class OnlineJob(Job):
    """Its dataset has no episodes, unless it starts from some."""

    loop_module: ClassVar[str] = Loop.__module__
    report_features: ClassVar[tuple[str, ...]] = ("online",)

    online: Online

    @property
    def max_group_size(self) -> int:
        return 1

    def list_stages(self) -> dict[str, Job]:
        if self.method.build_stages():
            raise UserError(f"{self.method.name} has stages, which need a fixed dataset. Use `udrl run`.")
        return {}

    def create_loop(
        self,
        runs: Sequence[Run],
        device: torch.device,
        states: Sequence[dict[str, Any]],
        stage_weights: Sequence[dict[str, Any]],
    ) -> TrainingLoop:
        return Loop(self.online, self.method, self.train, self.evaluation, self.data, runs[0], device, *states)

    def count_rollouts(self) -> int:
        return self.evaluation.episodes  # each seed's commands will come from its own buffer

    def describe(self) -> VariantRecord:
        # The evaluation's goal steers collection, and its other settings shape the learning curve.
        evaluation = {key: getattr(self.evaluation, key) for key in ("goal", "greedy", "episodes")}
        online = dataclasses.asdict(self.online) | {"watching": evaluation}
        if self.online.policy:
            weights = load_policy(self.online.policy).policy.state_dict().values()
            content = b"".join(tensor.numpy().tobytes() for tensor in weights)
            online["weights"] = hashlib.sha256(content).hexdigest()[:12]
        return super().describe().model_copy(update={"online": serialize_value(online)})


def train_online(
    settings: Online = Online(),
    method: Method = UDRL(),
    *,
    data: Dataset | None = None,
    seeds: int | Sequence[int] = 1,
    train: Train = Train(hidden=(64, 64), gaussian=True),
    evaluation: Eval = Eval(),
    compute: Compute = Compute(),
    style: Style = Style(),
    out: str | Path = "results/online",
) -> Results:
    """Learn by interaction, from random episodes, from `data`, or from the stored `settings.policy`.

    Args:
        settings: How episodes are collected and kept.
        method: A supervised method.
        data: Episodes to pre-train on and to fill the first buffer with.
        seeds: How many training seeds, or a list of them.
        train: The network, and the updates of any pre-training.
        evaluation: How the policy is scored.
        compute: How the machine is used.
        style: What the tables and figures show.
        out: The output directory.

    Returns:
        The results, with the learning curve in `learning`.
    """
    require_types([(settings, Online), (train, Train), (evaluation, Eval), (compute, Compute), (style, Style)])
    require_types([(method, Method)])
    if not isinstance(method, Imitation):
        raise UserError(f"{method.name} cannot be trained online. Use udrl, gcsl or another supervised method.")
    if evaluation.checkpoints:
        raise UserError("an online run is scored in every iteration, so it takes no eval.checkpoints.")
    data = _build_initial_dataset(settings, data)
    if data.info.layout.images:
        raise UserError("online training does not take images. Collect a dataset with `udrl collect`, and run on that.")
    job = OnlineJob(
        data=data,
        method=method,
        train=_derive_train_settings(settings.policy, method, train, data.info) if settings.policy else train,
        evaluation=dataclasses.replace(evaluation, tune_episodes=0),
        seeds=parse_seeds(seeds),
        online=settings,
    )
    return compare_jobs([job], out, compute, style)


def _build_initial_dataset(settings: Online, data: Dataset | None) -> Dataset:
    named = Environment.named(settings.env or "CartPole-v1", settings.env_kwargs, settings.time_limit)
    if data is not None:
        if settings.env:
            data = data.with_info(env=named, time_limit=named.time_limit)
        elif data.info.env is None or settings.env_kwargs or settings.time_limit:
            raise UserError(f"name the environment in which to go on from {data.info.name}: set online.env.")
        data = prepare(data)
        return data.with_delayed_reward() if settings.delayed_reward else data
    if settings.delayed_reward:
        named = dataclasses.replace(named, wrappers=((DELAYED_REWARD, {}),))
    with named.make() as env:
        layout, actions = ObservationSpec.of(env.observation_space), action_space(env)
    info = Info(name=named.id, layout=layout, actions=actions, env=named, time_limit=named.time_limit)
    return Dataset(**{name: np.empty(0, np.int64) for name in ARRAYS}, frames=(), info=info)


def _derive_train_settings(path: str, method: Imitation, train: Train, info: Info) -> Train:
    """The training settings of a stored policy, once it is known that `method` builds the same network."""
    assert info.env
    agent = load_policy(path)
    with info.env.make() as env:
        agent.check_fits(env)
    design = dataclasses.replace(agent.design, **{"inputs": (), "mixing": "gated", **method.conditioning()})
    with seed_global_generators(0):
        rebuilt = Policy(method, design)
    if design != agent.design or rebuilt.state_dict().keys() != agent.policy.state_dict().keys():
        raise UserError(f"{path} was not trained with {method.name}. Set method= to the one that trained it.")
    return dataclasses.replace(train, hidden=design.hidden, gaussian=design.continuous == "gaussian")
