"""One seed of online UDRL (Srivastava et al. 2019), or of iterated GCSL."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from offline_udrl.core.settings import Eval, Train
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import ARRAYS, Dataset
from offline_udrl.data.seeding import COLLECTION_STREAM, MONITORING_STREAM, generate_episode_seeds
from offline_udrl.evaluation.rollout import Actor, Episode, SimulatorPool
from offline_udrl.methods.base import Method
from offline_udrl.online import buffer
from offline_udrl.online.exploration import StickyExploration
from offline_udrl.online.replay import Replay
from offline_udrl.online.settings import Online
from offline_udrl.policies.agent import Agent
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.spec import PolicySpec
from offline_udrl.sources.collection.collect import Noisy
from offline_udrl.store.run import Run
from offline_udrl.training.checkpoints import load_policy
from offline_udrl.training.loop import Trainer

EVALUATIONS = 20


class Loop:
    """All randomness depends on the seed and the iteration alone, so a loop rebuilt from `state` goes on exactly.

    `start` has the environment, and any episodes to begin from.
    """

    def __init__(
        self,
        settings: Online,
        method: Method,
        train: Train,
        evaluation: Eval,
        start: Dataset,
        run: Run,
        device: torch.device,
        state: dict[str, Any] | None = None,
    ) -> None:
        seed = run.seed
        self.settings, self.evaluation, self.info, self.seed = settings, evaluation, start.info, seed
        env = self.info.env
        assert env
        shortened = dataclasses.replace(env, time_limit=settings.collection_limit or env.time_limit)
        self.collecting, self.evaluating = SimulatorPool.of(shortened), SimulatorPool.of(env)
        self.replay = Replay(run, shortened, state["chunks"] if state else 0)
        self.log: list[dict[str, Any]] = state["log"] if state else []
        self.steps: int = state["steps"] if state else 0
        self.curves: list[list[list[float]]] = [[]]  # the loss on a changing buffer says little, so none is kept
        self.metrics: list[list[tuple[int, str, float]]] = [[]]
        train = dataclasses.replace(train, holdout=0)
        if state:
            self.data = Dataset(**{name: state["buffer"][name].numpy() for name in ARRAYS}, info=self.info)
            design = TypeAdapter(PolicySpec).validate_python(json.loads(state["design"]))
            self.trainer = Trainer(method, self.data, train, [seed], device, [state], design)
            return

        stored = load_policy(settings.policy) if settings.policy else None
        if len(start):
            self.data = start
        elif stored:
            commands = [stored.command(goal=evaluation.goal)] * settings.warmup
            self.data = self._collect(self._create_explorer(stored), commands)
        else:
            self.data = self._collect(Noisy(None, self.info.actions), [Episode(0).command] * settings.warmup)
        # The policy will meet states far beyond those of its first episodes, so none is clipped.
        design = stored.design if stored else dataclasses.replace(method.design(self.data, train), farthest=None)
        self.trainer = Trainer(method, self.data, train, [seed], device, design=design)
        if stored:
            self.trainer.learners[0].policy.load_state_dict(stored.policy.state_dict())
        elif len(start):
            self.trainer.advance(self.trainer.updates)
        else:
            self._widen_normalisers()
        self.data = buffer.select_episodes(self.data, settings.buffer, best=self.trainer.design.follows_returns)

    def _widen_normalisers(self) -> None:
        """Random episodes show little of what is to come, so commands get fixed scales and no column is masked."""
        policy, settings = self.trainer.learners[0].policy, self.settings
        policy.scale_state.gain[self.data.spread.span == 0] = 1
        policy.scale_command.gain[policy.scale_command.gain == 0] = 1
        full_return = np.abs(self.data.returns).sum() / len(self.data) * self.data.longest or 1
        scales = {"return": settings.return_scale or 1 / full_return}
        scales["horizon"] = settings.horizon_scale or 1 / self.data.longest
        inputs = policy.design.inputs
        if policy.sizes.command == len(inputs) and set(inputs) <= scales.keys():
            policy.scale_command.mean.zero_()
            policy.scale_command.gain.copy_(torch.tensor([scales[name] for name in inputs]))

    def _create_explorer(self, agent: Agent) -> Actor:
        """Sampled actions or, from a policy that only gives a mean, noisy ones."""
        settings = self.settings
        actor: Actor = Noisy(agent, agent.design.actions, (settings.noise, settings.noise))
        if self.info.actions.discrete or agent.design.continuous != "squared":
            temperature = 1 + (settings.temperature - 1) * self.steps / settings.steps
            actor = Agent(agent.policy, agent.profile, greedy=False, temperature=temperature)
        return StickyExploration(actor, settings.commit) if settings.commit else actor

    def _roll_out(self, actor: Actor, commands: Sequence[np.ndarray], *stream: int, record: bool) -> list[Episode]:
        episodes = list(map(Episode, generate_episode_seeds(len(commands), self.seed, *stream), commands))
        for _ in (self.collecting if record else self.evaluating).roll_out(actor, episodes, record=record):
            pass
        return episodes

    def _collect(self, actor: Actor, commands: Sequence[np.ndarray]) -> Dataset:
        episodes = self._roll_out(actor, commands, COLLECTION_STREAM, len(self.log), self.steps, record=True)
        self.steps += sum(episode.length for episode in episodes)
        self.replay.pending += episodes if self.settings.save_replay else []
        return buffer.build_dataset(episodes, self.info)

    def iterate(self) -> None:
        """Fit to the buffer, then collect with commands a little above its best."""
        settings, previous_steps, goal = self.settings, self.steps, self.evaluation.goal
        self.trainer.set_data(self.data)
        self.trainer.advance(settings.updates)
        agent = Agent(self.trainer.copy_policy(), ReturnStatistics.of(self.data), greedy=self.evaluation.greedy)
        rng = np.random.default_rng([self.seed, len(self.log)])
        returns, horizon = buffer.sample_exploratory_commands(self.data, settings.best, settings.episodes, rng)
        commands = [agent.command(value, horizon if agent.design.follows_returns else None, goal) for value in returns]
        collected = self._collect(self._create_explorer(agent), commands)
        merged, follows_returns = buffer.concatenate(self.data, collected), agent.design.follows_returns
        self.data = buffer.select_episodes(merged, settings.buffer, best=follows_returns, forget=settings.forget)

        row = {
            "iteration": len(self.log) + 1,
            "steps": self.steps,
            "commanded_return": float(returns.mean()) if agent.design.follows_returns else None,
            "collected_return": float(collected.returns.mean()),
            "buffer_return": float(self.data.returns.mean()),
            "evaluation_return": None,
        }
        if not self.log or previous_steps * EVALUATIONS // settings.steps < self.steps * EVALUATIONS // settings.steps:
            commands = [agent.command(goal=goal)] * self.evaluation.episodes
            evaluated = self._roll_out(agent, commands, MONITORING_STREAM, record=False)
            row["evaluation_return"] = float(np.mean([episode.achieved_return for episode in evaluated]))
        self.log.append(row)

    def take_snapshots(self) -> dict[int, list[Policy]]:
        return {}

    @property
    def progress(self) -> float:
        return min(1, self.steps / self.settings.steps) if self.log else 0

    def run(self) -> Iterator[None]:
        with self.collecting, self.evaluating:
            while self.progress < 1:
                self.iterate()
                yield
        self.replay.finish()

    def get_state(self, index: int = 0) -> dict[str, Any]:
        arrays = {name: torch.tensor(getattr(self.data, name)) for name in ARRAYS}
        loop_state = {"log": self.log, "steps": self.steps, "buffer": arrays, "chunks": self.replay.flush()}
        return self.trainer.get_state() | loop_state | {"design": json.dumps(dataclasses.asdict(self.trainer.design))}

    def get_result(self, index: int = 0) -> tuple[Policy, ReturnStatistics, dict[str, Any]]:
        policy, _, record = self.trainer.get_result(0)
        return policy, ReturnStatistics.of(self.data), {"log": self.log, "precision": record["precision"]}
