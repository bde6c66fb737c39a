"""What the training loop and the rollouts ask of a method."""

import dataclasses
import math
import re
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Train
from offline_udrl.core.validation import NonNegative, Positive, SmallCount, ValidatedSettings, find_declaring_class
from offline_udrl.data import commands
from offline_udrl.data.dataset import Dataset
from offline_udrl.data.scales import compute_column_statistics
from offline_udrl.policies.networks import Conditioned
from offline_udrl.policies.policy import Networks, Policy, Step
from offline_udrl.policies.spec import PolicySpec, Sizes
from offline_udrl.policies.vision import Shape, SmallCNN

Batch = dict[str, Tensor]  # each has a row for each example
Losses = Tensor | dict[str, Tensor]  # a scalar, or scalars by name
Examples = dict[str, Tensor | np.ndarray]

DATA_HOOKS = ("episode_weights", "step_weights", "label", "conditioning", "choose_default_return")  # see no network


def resolve_frame_count(data: Dataset, train: Train) -> int | None:
    """Return `train.frames` or its default, or None for data with no images.

    Four frames show motion. An image with other channels than grey or colour is taken to be a stack already.
    """
    images = data.info.layout.images
    return (train.frames or (4 if all(image.frame_shape[0] in (1, 3) for image in images) else 1)) if images else None


@dataclass(frozen=True, kw_only=True)
class Method(ValidatedSettings):
    """Modules, the examples that they learn from, a loss, and a way to act. Only `loss` has no default.

    The settings `train.batch_size` and `train.learning_rate`, where given, replace the fields of those names.

    `replayable = True` promises that an update is a fixed sequence of tensor operations, with no hooks and no Python
    state, so that it may be vectorized over seeds and replayed. Any other method runs as written.
    A subclass inherits the promise only if it defines nothing but fields and `DATA_HOOKS`.
    """

    section: ClassVar[str] = "method."
    takes_images: ClassVar[bool] = True
    replayable: ClassVar[bool] = False
    __assigned_names__: ClassVar[frozenset[str]]  # the names that the class body assigned

    name: str = ""
    batch_size: SmallCount = 256
    learning_rate: Positive = 3e-3
    budget: Positive = 1.0  # unless `train.updates` is given, it multiplies `count_default_updates`
    weight_decay: NonNegative = 0.0
    gradient_norm: Positive | None = None  # each update's gradient is clipped to this norm

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `dataclass(slots=True)` builds the class a second time, with both attributes and without the defaults.
        if "__assigned_names__" not in vars(cls):
            cls.__assigned_names__ = frozenset(vars(cls))
        if "replayable" not in vars(cls):
            cls.replayable = _inherits_replayable(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            # A dataclass ignores a new value for an inherited field unless it comes with an annotation.
            classes = type(self).__mro__
            for cls in classes[: classes.index(find_declaring_class(type(self), field.name))]:
                if field.name in vars(cls).get("__assigned_names__", vars(cls)):
                    raise UserError(
                        f"{cls.__name__}.{field.name} would be ignored. Give it a type, as in "
                        f"`{field.name}: float = 1`, and put @dataclass(frozen=True, kw_only=True) above the class."
                    )
        super().__post_init__()
        if not self.name:
            object.__setattr__(self, "name", re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower())

    # What the policy is

    def conditioning(self) -> dict[str, Any]:
        """Say what the policy is conditioned on.

        Returns:
            Fields of `PolicySpec`: which `inputs` of the command the policy sees, and their `mixing` with the state.
            With `takes_command=False`, `act` makes those inputs itself, and no return is commanded or swept.
        """
        return {}

    def choose_default_return(self, data: Dataset) -> float | None:
        """Choose the commanded return of the headline score, from the data alone.

        Args:
            data: The whole dataset.

        Returns:
            A return, or None for the mean return of the best 1% of the episodes.
        """
        return None

    def build_stages(self) -> dict[str, "Method"]:
        """Return the methods to train first, in order and with the same seed.

        Returns:
            The methods by name. `networks.stages[name]` has all the networks of each, frozen.
        """
        return {}

    def design(self, data: Dataset, train: Train) -> PolicySpec:
        """Describe the policy as plain data, from which it can be built again.

        Args:
            data: The whole dataset.
            train: The shared training settings.
        """
        shared: dict[str, Any] = {"hidden": train.hidden, "continuous": "gaussian" if train.gaussian else "squared"}
        spaces: dict[str, Any] = {"layout": data.info.layout, "actions": data.used_actions, "longest": data.longest}
        masks = [part for part in data.info.layout.parts if part.name == "action_mask"]
        spaces["masked"] = any((part.width,) == data.info.actions.sizes for part in masks)
        stages = self.build_stages()
        if not all(str(name).isidentifier() and isinstance(stage, Method) for name, stage in stages.items()):
            raise UserError(f"{self.name}.build_stages gave {stages}. Return a dict such as {{'critic': IQL()}}.")
        shared["stages"] = tuple((name, design_stage(stage, data, train)) for name, stage in stages.items())
        default_return = self.choose_default_return(data)
        shared["default_return"] = None if default_return is None else float(default_return)
        design = PolicySpec(**spaces | shared | self.conditioning(), frames=resolve_frame_count(data, train) or 1)
        pictured_goal = "goal" in design.inputs and "achieved_goal" not in design.layout.columns
        if data.frames and (pictured_goal or not self.takes_images):
            raise UserError(f"{self.name} does not take images, which {data.info.name} has. Use bc, udrl or dt.")
        return design

    def module(self, sizes: Sizes) -> nn.Module:
        """Build the policy's network.

        Args:
            sizes: The dimensions that the networks need.

        Returns:
            A module that maps a standardised state and command, each (batch, n), to (batch, sizes.output).
        """
        return Conditioned(sizes)

    def encoder(self, shape: Shape) -> nn.Module:
        """Build the network that reads one image.

        Args:
            shape: The channels, height and width of a stack of frames.

        Returns:
            A module that maps standardised stacks, (batch, *shape), to (batch, features).
        """
        return SmallCNN(shape)

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        """Build the modules that only training needs, such as critics.

        Args:
            sizes: The dimensions that the networks need.
            policy: The module that `module` returned.

        Returns:
            The modules, by their names in `networks`.
        """
        return {}

    def features(self, command: Tensor, design: PolicySpec) -> Tensor:
        """Select what the module is told of a command.

        Args:
            command: Raw commands, with the columns of `data.commands`.
            design: The policy's specification.

        Returns:
            The features before they are standardised, shape (n, sizes.command).
        """
        return command[:, commands.columns(design.inputs, design.goal_width)]

    def fit(self, policy: Policy, data: Dataset) -> None:
        """Set the policy's normalisers, which must be the same for every seed.

        Args:
            policy: The untrained policy.
            data: The whole dataset.
        """
        policy.scale_state.fit(data.spread)
        if policy.sizes.command:
            policy.scale_command.fit(compute_column_statistics(self.sample_features(policy, data), drop_outliers=False))

    def sample_features(self, policy: Policy, data: Dataset) -> np.ndarray:
        """Return the command features of 50,000 fixed rows of `data`, to fit the normaliser of `policy`."""
        rows = np.random.default_rng(0).integers(len(data), size=50_000)
        return self.features(torch.from_numpy(self.label(data, rows, np.random.default_rng(0))), policy.design).numpy()

    # What it learns from

    def needs_rewards(self) -> bool:
        """Return whether the method is refused on data that has no rewards."""
        return True

    def step_weights(self, data: Dataset) -> np.ndarray:
        """Say how often each step is drawn, relative to the others.

        Args:
            data: The whole dataset.

        Returns:
            A non-negative weight for each step, shape (len(data),).
        """
        return np.ones(len(data))

    def label(self, data: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Relabel steps with the commands that they are examples of.

        Args:
            data: The whole dataset.
            rows: Indices of steps in `data`, shape (n,).
            rng: The source of any randomness.

        Returns:
            A raw command for each of `rows`, with the columns of `data.commands`.
        """
        return commands.label_in_hindsight(data, rows)

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        """Build the arrays that `loss` needs.

        If the data has images, their features join each array whose name ends in `states` before `loss` sees it.

        Args:
            data: The whole dataset.
            rows: Indices of steps in `data`, shape (n,).
            policy: Its `states` and `commands` standardise inputs.
            rng: The source of any randomness.

        Returns:
            Arrays or tensors by name, each with one entry for each of `rows`.
        """
        commanded = policy.sizes.command > 0
        return {
            "states": policy.states(data.observations.take(rows, axis=0)),
            "commands": policy.commands(self.label(data, rows, rng)) if commanded else torch.empty(len(rows), 0),
            "actions": policy.design.actions.encode(data.actions.take(rows, axis=0)),
        }

    # How it learns

    def count_default_updates(self, data: Dataset) -> int:
        """Return the updates that `budget` multiplies: one for every 40 steps, from 4,000 to 10,000."""
        return 10_000 if data.frames else int(np.clip(round(data.full_step_count / 40, -3), 4000, 10_000))

    def loss(self, networks: Networks, batch: Batch) -> Losses:
        """Compute the objective of one update, for one seed.

        Args:
            networks: The method's modules by name. `networks.policy` is the one from `module`, and
                `networks.progress` is the fraction of the updates that is done.
            batch: The result of `examples`, as tensors on the training device.

        Returns:
            A scalar tensor to minimise, or a dict of scalars. Its entry `loss` is minimised, and the others are logged.
        """
        raise NotImplementedError("a subclass of Method must define `loss`. Imitation has one already.")

    def optimiser(self, networks: Networks) -> torch.optim.Optimizer | dict[str, torch.optim.Optimizer]:
        """Build the optimiser. The default gives image encoders an eighth of the learning rate.

        Args:
            networks: The method's modules by name. `networks.policy` is the one from `module`.

        Returns:
            Any optimiser of `torch.optim`. `schedule` is told each parameter group's `name`.
            Or several by name, of which each minimises only the entry NAME_loss of the dict that `loss` returns.
        """
        groups = [
            {"name": name, "params": parameters} | ({"lr": self.learning_rate / 8} if name == "vision" else {})
            for name, network in networks.items()
            if (parameters := [parameter for parameter in network.parameters() if parameter.requires_grad])
        ]
        return torch.optim.AdamW(groups, lr=self.learning_rate, weight_decay=self.weight_decay, fused=True)

    def schedule(self, network: str, progress: float) -> float:
        """Scale a learning rate during training.

        Args:
            network: The name of a parameter group.
            progress: The fraction of the updates that is done, from 0 to 1.

        Returns:
            The factor on that group's initial learning rate.
        """
        return (1 + math.cos(math.pi * progress)) / 2

    def after_update(self, networks: Networks) -> None:
        """Move target networks or averages after each update. No gradients are recorded here.

        Args:
            networks: The method's modules by name. `networks.policy` is the one from `module`.
        """

    def cycle(self) -> int:
        """Return the number of updates after which they repeat. `networks.phase` counts from 0 through each cycle."""
        return 1

    # How it acts

    def memory(self, sizes: Sizes) -> int:
        """Return how many numbers `act` carries in `step.memory` from one step of an episode to the next."""
        return 0

    def act(self, networks: Networks, step: Step) -> Tensor:
        """Choose an action for each running episode.

        Args:
            networks: Only `policy`, `head` and `stages` are stored, and so present here.
            step: The inputs of this step.

        Returns:
            A row for each episode, encoded as in `batch["actions"]`.
        """
        return networks.head.act(networks.policy(step.state, step.command), step.temperature)


def design_stage(stage: Method, data: Dataset, train: Train) -> PolicySpec:
    """Return the specification of `stage` when another method trains it first."""
    return dataclasses.replace(stage.design(data, train), is_stage=True)


def _inherits_replayable(cls: type[Method]) -> bool:
    """Return whether each `Method` base of `cls` is replayable, and `cls` and its mixins add only fields and hooks."""
    method_bases = [base for base in cls.__bases__ if issubclass(base, Method)]
    inherited_classes = {ancestor for base in method_bases for ancestor in base.__mro__}
    for owner in set(cls.__mro__) - inherited_classes:
        for name, value in vars(owner).items():
            is_code = isinstance(value, FunctionType | property | staticmethod | classmethod)
            replaces_code = any(isinstance(getattr(base, name, None), FunctionType) for base in method_bases)
            if (is_code or replaces_code) and name not in DATA_HOOKS and not name.startswith("__"):
                return False
    return all(base.replayable for base in method_bases)
