from dataclasses import dataclass

import torch

import offline_udrl as udrl


@dataclass(frozen=True, kw_only=True)
class ReturnPredictor(udrl.UDRL):
    """Predicts a high expectile of the standardised return-to-go from the state."""

    horizon: bool = False
    expectile: float = 0.99

    def module(self, sizes):
        return udrl.MLP(sizes.state, *sizes.hidden, 1)

    def loss(self, networks, batch):
        errors = batch["commands"] - networks.policy(batch["states"])
        weights = torch.where(errors < 0, 1 - self.expectile, self.expectile)
        return {"loss": (weights * errors.square()).mean(), "bias": -errors.mean()}


@dataclass(frozen=True, kw_only=True)
class TwoStage(udrl.UDRL):
    """UDRL that commands itself, at each step, the return that its first stage predicts."""

    expectile: float = 0.99

    def build_stages(self):
        return {"predictor": ReturnPredictor(expectile=self.expectile)}

    def conditioning(self):
        return {"inputs": ("return",), "takes_command": False}

    def act(self, networks, step):
        command = networks.stages["predictor"].policy(step.state)
        return networks.head.act(networks.policy(step.state, command), step.temperature)
