import math
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_udrl.core.validation import NonNegative, Positive, Width
from offline_udrl.methods.base import Batch
from offline_udrl.methods.value_based import Critics, ValueBased, copy_frozen, freeze_parameters, gather_action_values
from offline_udrl.policies.head import Head
from offline_udrl.policies.policy import Networks
from offline_udrl.policies.spec import Sizes

PROPOSALS_PER_CALL = 4  # with more, a product's operands no longer fit in the processor's cache
BACKPROPAGATED = 3  # of the proposals for each state


@dataclass(frozen=True, kw_only=True)
class CQL(ValueBased):
    """Conservative Q-learning, CQL(H) (Kumar et al. 2020). The critic minimises

    (r + discount Q_target(s', pi(s')) - Q(s, a))^2  +  weight (log sum_a' exp Q(s, a') - Q(s, a))

    Discrete actions: double DQN with a Huber loss, and the policy is the Q-network. Continuous actions: a SAC actor
    with a tuned temperature, and the sum is estimated from `samples` actions each of pi(s), pi(s') and the uniform.
    """

    replayable: ClassVar[bool] = True

    budget: Positive = 10.0
    weight: NonNegative = 5.0
    discrete_weight: NonNegative = 1.0
    samples: Width = 10
    policy_share: Positive = 0.333
    """The fraction of the learning rate that the policy and its temperature get."""

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        discrete = networks.head.actions.discrete
        return (self._compute_discrete_loss if discrete else self._compute_continuous_loss)(networks, batch).mean()

    def _compute_discrete_loss(self, networks: Networks, batch: Batch) -> Tensor:
        policy, head, no_command = networks.policy, networks.head, batch["commands"]
        with torch.no_grad():
            best = head.act(policy(batch["next_states"], no_command)).nan_to_num().long()
            future = gather_action_values(networks["target"](batch["next_states"], no_command), best, head.actions)
        values, backup = policy(batch["states"], no_command), batch["rewards"] + batch["discounts"] * future
        logged = gather_action_values(values, batch["actions"], head.actions)
        error = functional.huber_loss(logged, backup, reduction="none")
        return error + self.discrete_weight * head.loss(values, batch["actions"])

    def _compute_continuous_loss(self, networks: Networks, batch: Batch) -> Tensor:
        head, critics, states, actions = networks.head, networks["critics"], batch["states"], batch["actions"]
        outputs, width, count = networks.policy(states, batch["commands"]), actions.shape[-1], self.samples
        with torch.no_grad():
            current = _sample_actions(head, outputs, count)
            successor = _sample_actions(head, networks.policy(batch["next_states"], batch["commands"]), count + 1)
            future = networks["target"](batch["next_states"], successor[0][-1]).amin(0)
            backup = batch["rewards"] + batch["discounts"] * future
            proposals = torch.cat([current[0], successor[0][:-1], torch.rand_like(current[0]) * 2 - 1])
            densities = torch.cat([current[1], successor[1][:-1], torch.full_like(current[1], -width * math.log(2))])
        logged = critics(states, actions)
        gap = compute_soft_maximum(cast(Critics, critics), states, proposals, densities) - logged
        critic_loss = ((logged - backup).square() + self.weight * gap).sum(0)

        (action,), (log_density,) = _sample_actions(head, outputs, 1)
        log_temperature = networks["temperature"].get_parameter("0")
        with freeze_parameters(critics):
            actor_loss = log_temperature.exp().detach() * log_density - critics(states, action).amin(0)
        return critic_loss + actor_loss - log_temperature * (log_density.detach() - width)

    def conditioning(self) -> dict[str, Any]:
        return {"continuous": "squashed"}

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        if sizes.design.actions.discrete:
            return {"target": copy_frozen(policy)}
        return super().other_networks(sizes, policy) | {"temperature": nn.ParameterList([torch.zeros(1)])}

    def schedule(self, network: str, progress: float) -> float:
        return 1.0 if network == "critics" else self.policy_share


def compute_soft_maximum(critics: Critics, states: Tensor, proposals: Tensor, densities: Tensor) -> Tensor:
    """log sum exp (Q - log density) over the proposals, (count, batch, width), for each critic: (2, batch).

    Its gradient is the softmax-weighted mean of the gradients of Q. Backpropagating through a few proposals drawn
    by those weights estimates that without bias, in less than half the time.
    """
    pairs = torch.cat([states.expand(len(proposals), -1, -1), proposals], dim=-1)
    maxima = []
    for critic in critics.members:
        with torch.no_grad():
            values = torch.cat([critic(chunk)[..., 0] for chunk in pairs.split(PROPOSALS_PER_CALL)])
            scores = (values - densities).T.contiguous()
            points = torch.arange(BACKPROPAGATED, device=scores.device) + torch.rand_like(scores[:, :1])
            drawn = torch.searchsorted(scores.softmax(-1).cumsum(-1), points / BACKPROPAGATED)
        indices = drawn.T.clamp(max=len(proposals) - 1)[..., None].expand(-1, -1, pairs.shape[-1])
        mean = critic(pairs.gather(0, indices))[..., 0].mean(0)
        maxima.append(scores.logsumexp(-1) + (mean - mean.detach()))
    return torch.stack(maxima)


def _sample_actions(head: Head, outputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Reparameterised tanh-Gaussian actions, (count, batch, width), and their log densities, (count, batch)."""
    mean, log_std = head.gaussian(outputs)
    noise = torch.randn(count, *mean.shape, device=mean.device)
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_slope).sum(-1)
