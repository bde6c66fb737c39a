"""The benchmark's own network and training step as an eUDRL iteration on a finite MDP, to set beside the exact one."""

from dataclasses import dataclass

import numpy as np
import torch

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Train
from offline_udrl.data import commands
from offline_udrl.data.dataset import Dataset, Ending, Info
from offline_udrl.data.spaces import Actions, ObservationField, ObservationSpec
from offline_udrl.methods.gcsl import GCSL
from offline_udrl.tabular.mdp import CommandMDP
from offline_udrl.tabular.recursion import Segments
from offline_udrl.tabular.sampled import sample_episodes
from offline_udrl.training.loop import Trainer

UPDATES = 400  # in each iteration
MAX_COMMAND_STATES = 200_000


@dataclass(frozen=True, kw_only=True)
class _EverySegmentAlike(GCSL):
    """A step is drawn in proportion to the segments that begin there, as the exact analysis counts them."""

    def step_weights(self, data: Dataset) -> np.ndarray:
        remaining = data.stops[data.episode_of] - np.arange(len(data))
        return remaining if self.segments == "arbitrary" else np.ones(len(data))


class NeuralStep:
    def __init__(self, episodes: int, segments: Segments, seed: int) -> None:
        self.episodes, self.seed, self.rng = episodes, seed, np.random.default_rng(seed)
        self.method = _EverySegmentAlike(horizon=True, segments="arbitrary" if segments == "all" else "trailing")
        self.trainer: Trainer | None = None

    def __call__(self, mdp: CommandMDP, policy: np.ndarray) -> np.ndarray:
        if mdp.initial.size > MAX_COMMAND_STATES:
            raise UserError(
                f"the network is read out at {mdp.initial.size:,} commands and the limit is {MAX_COMMAND_STATES:,}."
            )
        horizons, goals, states, actions = mdp.shape
        sizes = {"state": states, "achieved_goal": goals}
        layout = ObservationSpec(tuple(ObservationField((name,), (), (size,), (0,)) for name, size in sizes.items()))
        observations = layout.join([np.arange(states), mdp.goal_of])
        visited, taken, lengths = sample_episodes(mdp, policy, self.episodes, self.rng)
        real = np.arange(horizons) < lengths[:, None]
        data = Dataset(
            observations=observations[visited[:, :-1][real]],
            actions=taken[real][:, None],
            rewards=np.zeros(real.sum()),
            lengths=lengths,
            endings=np.full(len(lengths), Ending.TIMEOUT),
            final_observations=observations[visited[np.arange(len(lengths)), lengths]],
            info=Info(name="finite MDP", layout=layout, actions=Actions((), sizes=(actions,), starts=(0,))),
        )
        if self.trainer is None:
            train = Train(hidden=(128, 128), learning_rate=3e-3, holdout=0)
            self.trainer = Trainer(self.method, data, train, [self.seed])
        self.trainer.set_data(data)
        self.trainer.advance(UPDATES)

        h, g, s = np.indices(mdp.initial.shape).reshape(3, -1)
        raw_commands = commands.make(np.zeros(len(h)), h + 1, h + 1, np.eye(goals)[g])
        trained = self.trainer.copy_policy()
        with torch.no_grad():
            logits = trained.networks.policy(trained.states(observations[s]), trained.commands(raw_commands))
        return logits.double().softmax(-1).numpy().reshape(mdp.shape)
