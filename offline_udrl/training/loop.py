"""The one training loop."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Train
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset
from offline_udrl.data.sampling import Sampler, select_holdout
from offline_udrl.methods.base import Method, resolve_frame_count
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.randomness import seed_global_generators
from offline_udrl.policies.spec import PolicySpec
from offline_udrl.training.batches import BatchSource
from offline_udrl.training.learner import Learner
from offline_udrl.training.precision import choose_precision, configure_arithmetic
from offline_udrl.training.runners import create_runner, split_block

CURVE_POINTS = 20
_INITIAL, _BATCHES, _CURVE, _TRIAL = range(4)  # independent random streams of a seed


def resolve_settings(train: Train, method: Method, data: Dataset) -> Train:
    """Replace each None in `train` with its default for `method` and `data`. Images get a quarter of the batch."""
    return dataclasses.replace(
        train,
        updates=train.updates or math.ceil(method.budget * method.count_default_updates(data)),
        batch_size=train.batch_size or (math.ceil(method.batch_size / 4) if data.frames else method.batch_size),
        learning_rate=train.learning_rate or method.learning_rate,
        frames=resolve_frame_count(data, train),
    )


class Trainer:
    """Trains several seeds of one method, each exactly as it would train alone.

    Args:
        method: What to train.
        data: The dataset, in its environment's spaces.
        train: The shared training settings.
        seeds: The training seeds.
        device: Where the updates run. The default is the CPU.
        states: For each seed, a result of `get_state` to resume from.
        design: The policy's specification, if it is not to be derived from `data`.
        snapshot_updates: The update counts at which to keep a copy of each policy.
        stage_weights: For each seed, the weights of each stage by its name. By default the stages are trained here.

    Attributes:
        curves: For each seed, rows of the update count, the training loss and any held-out loss.
        metrics: For each seed, rows of the update count, the name of another entry of `loss`, and its value.

    Raises:
        VectorizationError: If there are several seeds, and they have to train one at a time.
    """

    def __init__(
        self,
        method: Method,
        data: Dataset,
        train: Train,
        seeds: Sequence[int],
        device: torch.device | None = None,
        states: Sequence[dict[str, Any]] = (),
        design: PolicySpec | None = None,
        snapshot_updates: Sequence[int] = (),
        stage_weights: Sequence[dict[str, Any]] = (),
    ) -> None:
        if method.needs_rewards() and not data.info.rewarded:
            raise UserError(
                f"{method.name} needs rewards, and the data has none. Use method=bc, or name them in dataset.columns."
            )
        shared_train, train = train, resolve_settings(train, method, data)
        assert train.updates and train.batch_size and train.learning_rate
        self.method = dataclasses.replace(method, batch_size=train.batch_size, learning_rate=train.learning_rate)
        self.seeds, self.device = seeds, device or torch.device("cpu")
        self.updates, self.holdout = train.updates, train.holdout
        self.precision = choose_precision(train.precision, self.device)
        self.update_count: int = states[0]["done"] if states else 0
        self.curves: list[list[list[float]]] = [state["curve"] for state in states] or [[] for _ in seeds]
        self.metrics: list[list[tuple[int, str, float]]] = [
            state.get("metrics", []) for state in states or [{}] * len(seeds)
        ]
        self._snapshot_updates, self._snapshots = sorted(snapshot_updates), dict[int, list[Policy]]()
        self._losses = torch.zeros(())

        self.learners, self.design = [], design or self.method.design(data, train)
        if self.design.stages and not (stage_weights or states):
            stage_weights = [self._train_stages(data, shared_train, seed) for seed in seeds]
        data = data.with_history(self.design.frames)
        for index, seed in enumerate(seeds):
            with seed_global_generators(seed, _INITIAL):
                policy = Policy(self.method, self.design)
                for name, weights in stage_weights[index].items() if stage_weights else ():
                    policy.stages[name].load_state_dict(weights)
                self.method.fit(policy, data)
                if policy.vision:
                    policy.vision.fit(data)
                self.learners.append(Learner(self.method, policy, self.device, self.precision == "bf16", data.frames))
            if states:
                self.learners[-1].load_state_dict(states[index])
        self.set_data(data)
        self._block_size = int(np.clip(2**19 // (train.batch_size * data.observations.shape[1]), 1, 50))
        with configure_arithmetic():
            self.runner = create_runner(
                self.learners, lambda count: self.batches.sample_block(self.sampler, [_TRIAL], [0.5] * count)
            )

    def _train_stages(self, data: Dataset, train: Train, seed: int) -> dict[str, Any]:
        """Return the weights of each stage, trained in memory."""
        methods, weights = self.method.build_stages(), {}
        for name, design in self.design.stages:
            trainer = Trainer(methods[name], data, train, [seed], self.device, design=design)
            collections.deque(trainer.run(), maxlen=0)
            weights[name] = trainer.copy_policy().state_dict()
        return weights

    def set_data(self, data: Dataset) -> None:
        """Draw batches from `data` from now on."""
        self.data = data
        self._profile: ReturnStatistics | None = None  # computed on first use
        with seed_global_generators(0):
            weights = np.asarray(self.method.step_weights(data), np.float64)
        if weights.shape != (len(data),):
            raise UserError(f"{self.method.name} gives weights of shape {weights.shape} for {len(data):,} steps.")
        # The held-out loss is under the method's own weights, so a filter that rejects those episodes has none.
        is_held_out = select_holdout(data, self.holdout)
        has_holdout = weights[is_held_out].any() and weights[~is_held_out].any()
        self.sampler = Sampler(weights * ~is_held_out if has_holdout else weights)
        self.holdout_sampler = Sampler(weights * is_held_out) if has_holdout else None
        policies = {seed: learner.policy for seed, learner in zip(self.seeds, self.learners, strict=True)}
        self.batches = BatchSource(self.method, data, policies, self.device)

    def run(self, until: int | None = None, *, decay: bool = True) -> Iterator[int]:
        """Train up to update `until`, yielding the update count wherever `get_state` could be resumed exactly.

        With `decay=False`, the learning rates are constant and no loss curve is recorded.
        """
        until = until or self.updates
        while (start := self.update_count) < until:
            stop = min(start + self._block_size, until)
            progress = [min((index + 0.5) / self.updates, 1) for index in range(start, stop)]
            block = self.batches.sample_block(self.sampler, (_BATCHES, start), progress)
            rates = [self.learners[0].compute_learning_rates(fraction if decay else None) for fraction in progress]
            learning_rates = np.array(rates, np.float64)
            boundaries = [start, *(count for count in self._snapshot_updates if start < count < stop), stop]
            generators = seed_global_generators(self.seeds[0], _BATCHES, start, 1, device=self.device)
            with generators, configure_arithmetic():
                for first_update, self.update_count in itertools.pairwise(boundaries):
                    segment = slice(first_update - start, self.update_count - start)
                    batches = {name: tensor[segment] for name, tensor in block.items()}
                    self._losses = self.runner.run_updates(batches, learning_rates[segment], first_update)
                    if self.update_count in self._snapshot_updates:
                        self._snapshots[self.update_count] = list(map(self.copy_policy, range(len(self.seeds))))

            is_curve_point = decay and start * CURVE_POINTS // self.updates < stop * CURVE_POINTS // self.updates
            if is_curve_point or stop == until:  # not after every block, since it makes the CPU wait for a GPU
                self._require_finite_loss()
            if is_curve_point:
                self._extend_curves()
            yield stop

    def _require_finite_loss(self) -> None:
        if not torch.isfinite(self._losses).all():
            raise UserError(
                f"the loss stopped being finite by update {self.update_count:,}. Lower train.learning_rate."
            )

    def take_snapshots(self) -> dict[int, list[Policy]]:
        """Return each seed's policy at each of the `snapshot_updates` that were passed since the last call."""
        snapshots, self._snapshots = self._snapshots, {}
        return snapshots

    def advance(self, update_count: int) -> None:
        """Train for `update_count` more updates at a constant rate, as a loop that keeps changing the data does."""
        for _ in self.run(self.update_count + update_count, decay=False):
            pass

    def _extend_curves(self) -> None:
        """Append to each seed's curve its mean loss on fixed batches of training and of held-out episodes.

        The metrics are means over the same training batches.
        """
        samplers = filter(None, (self.sampler, self.holdout_sampler))
        blocks = [self.batches.sample_block(sampler, [_CURVE], [self.progress] * 4) for sampler in samplers]
        for index, learner in enumerate(self.learners):
            point: list[float] = [self.update_count]
            with (
                _use_eval_mode(learner.networks),
                seed_global_generators(self.seeds[index], _CURVE, device=self.device),
            ):
                for block in blocks:
                    batches = split_block({name: tensor[:, index] for name, tensor in block.items()})
                    means = _average_losses(list(map(learner.compute_losses, batches)))
                    point.append(means.pop("loss"))
                    if block is blocks[0]:
                        self.metrics[index] += [(self.update_count, name, value) for name, value in means.items()]
            self.curves[index].append(point)

    def copy_policy(self, index: int = 0) -> Policy:
        """Return a copy of the policy of `seeds[index]`, on the CPU and in evaluation mode."""
        with seed_global_generators(self.seeds[index], _INITIAL):
            policy = Policy(self.method, self.design)
        policy.load_state_dict(self.learners[index].policy.state_dict())
        return policy.eval()

    @property
    def progress(self) -> float:
        return self.update_count / self.updates

    def get_result(self, index: int) -> tuple[Policy, ReturnStatistics, dict[str, Any]]:
        """Return the policy of `seeds[index]`, the returns that its commands are chosen from, and its run record."""
        needs_start_states = self.design.follows_returns and not self.design.bounded
        self._profile = self._profile or ReturnStatistics.of(self.data, with_start_states=needs_start_states)
        record = {
            "curve": self.curves[index],
            "metrics": self.metrics[index],
            "effective_sample_size": round(self.sampler.effective_size),
            "precision": self.precision,
        }
        return self.copy_policy(index), self._profile, record

    def get_state(self, index: int = 0) -> dict[str, Any]:
        """Return all that resuming `seeds[index]` needs."""
        self._require_finite_loss()
        self.runner.export_optimiser_states()
        history = {"done": self.update_count, "curve": self.curves[index], "metrics": self.metrics[index]}
        return history | self.learners[index].state_dict()


def _average_losses(losses: Sequence[dict[str, torch.Tensor]]) -> dict[str, float]:
    """Return the mean of each entry over the batches that have it, to four digits."""
    values = collections.defaultdict(list)
    for name, value in itertools.chain.from_iterable(map(dict.items, losses)):
        values[name].append(value.item())
    return {name: float(f"{np.mean(entry_values):.4g}") for name, entry_values in values.items()}


@contextlib.contextmanager
def _use_eval_mode(networks: torch.nn.Module) -> Iterator[None]:
    """Put `networks` in evaluation mode inside the block. Gradients stay on, since a loss may compute some itself."""
    modes = {module: module.training for module in networks.modules()}
    networks.eval()
    yield
    for module, mode in modes.items():
        module.training = mode
