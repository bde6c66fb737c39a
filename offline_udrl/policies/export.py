"""A policy as an ONNX file that needs neither torch nor this package, and a note on how to call it."""

import contextlib
import io
import logging
import math
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from offline_udrl.core import files
from offline_udrl.data.commands import HORIZON, RETURN
from offline_udrl.data.images import Image
from offline_udrl.policies.agent import Agent
from offline_udrl.policies.policy import Policy


class _Exported(nn.Module):
    """The policy behind named float32 inputs, of which it has only those that it uses."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, design = policy, policy.design
        shapes = {
            "observation": (design.layout.width + design.layout.pixels,),
            "desired_return": () if design.follows_returns else None,
            "horizon": () if "horizon" in design.inputs and design.takes_command else None,
            "time_left": () if _needs_time_left(policy) else None,
            "goal": (design.goal_width,) if design.goal_width else None,
            "memory": (policy.memory,) if policy.memory else None,
        }
        self.shapes: dict[str, tuple[int, ...]] = {name: shape for name, shape in shapes.items() if shape is not None}

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        design, observation = self.policy.design, inputs["observation"].double()
        desired, horizon, time_left = (
            inputs.get(name, torch.ones_like(observation[:, 0])).double()
            for name in ("desired_return", "horizon", "time_left")
        )
        command = torch.stack([desired, horizon, time_left, desired / design.longest], dim=-1)
        if design.goal_width:
            command = torch.cat([command, inputs["goal"].double()], dim=-1)
        action, memory = self.policy(observation, command, inputs.get("memory", inputs["observation"][:, :0]))
        action = (action.long() if design.actions.discrete else action).reshape(-1, *design.actions.shape)
        return (action, memory) if self.policy.memory else (action,)


def _needs_time_left(policy: Policy) -> bool:
    early, late = torch.tensor(
        [[[1.0, 2, time_left, 1] + [1] * policy.design.goal_width] for time_left in (9, 3)]
    ).double()
    return not torch.equal(*(policy.method.features(command, policy.design) for command in (early, late)))


def write_onnx(agent: Agent, path: Path) -> None:
    """Write the policy of `agent` to `path` as ONNX, and a Markdown note on its inputs beside it."""
    exported, batch = _Exported(agent.policy).eval(), torch.export.Dim("batch")
    example = {name: torch.ones(3, *shape) for name, shape in exported.shapes.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            exported,
            kwargs={"inputs": example},
            input_names=list(example),
            output_names=["action", "next_memory"][: 1 + bool(agent.memory)],
            dynamic_shapes={"inputs": {name: {0: batch} for name in example}},
            verbose=False,
        )
    assert program
    model = program.model_proto
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # these hold the paths of source files
    model.doc_string = _format_usage_note(agent, exported.shapes)
    files.write(path, model.SerializeToString())
    files.write(path.with_suffix(".md"), model.doc_string)


def _describe_image_input(image: Image) -> str:
    steps = ["saved and opened again as Pillow's default JPEG"] * image.jpeg
    steps += ["shrunk with Pillow's BOX filter"] * (math.prod(image.frame_shape) < math.prod(image.shape))
    steps += [f"as (channels, height, width) = {image.frame_shape}", "from 0 to 255"]
    return f"{image.name} ({', '.join(steps)})"


def _format_usage_note(agent: Agent, shapes: dict[str, tuple[int, ...]]) -> str:
    design, profile = agent.design, agent.profile
    first = design.command(profile, design.default_return or profile.headline) if not design.goal_width else None
    desired, horizon = (profile.headline, design.longest) if first is None else first[[RETURN, HORIZON]]
    numbers = [f"{part.name} ({part.width}{', one-hot' * bool(part.sizes)})" for part in design.layout.parts]
    parts = ", ".join([*numbers, *map(_describe_image_input, design.layout.images)])
    counted = "After each step, subtract the reward." if "return" in design.inputs else "Keep it the same all episode."
    if design.get_command_rule(profile) == "start_state":
        counted += " Only some start states allow that return: ask for what the best episodes from a similar one got."
    origin = "The data's best episodes got" if design.default_return is None else "The method's own choice is"
    meanings = {
        "observation": f"The raw observation, flattened in this order: {parts}.",
        "desired_return": f"The return to collect. {origin} {desired:.9g}. {counted}",
        "horizon": f"The steps to take: {horizon:.0f} for that return. After each step, subtract 1, down to 1.",
        "time_left": f"Steps until the time limit: {design.longest} at first, then 1 less each step, down to 1.",
        "goal": "The `achieved_goal` to reach or, if the observation has none, the whole flattened observation.",
        "memory": "Zeros at an episode's start. After that, the output `next_memory` of the previous step.",
    }
    shape_texts = {name: f"(batch, {shape[0]})" if shape else "(batch,)" for name, shape in shapes.items()}
    rows = "".join(f"| `{name}` | {text} | {meanings[name]} |\n" for name, text in shape_texts.items())
    return (
        "# Calling policy.onnx\n\nEach input is float32, with a row for each episode. Normalising is done inside.\n\n"
        f"| Input | Shape | Meaning |\n| :-- | :-- | :-- |\n{rows}\n"
        f"The output `action` has a row for each episode, ready for `env.step`: {design.actions}. "
        f"{'It is a sample, drawn by the runtime.' if agent.samples else 'It is the likeliest action.'}\n"
    )
