"""Every conversion from a released format of records and checkpoints to the current one.

Release 0.1 wrote format 1, and release 0.2 wrote format 2. `tests/stored` holds a sample of each.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offline_udrl.core.errors import UserError
from offline_udrl.data.seeding import generate_evaluation_seeds

FORMAT = 3
Content = dict[str, Any]


def get_format(content: Any, path: Path) -> int:
    """Return the format of the record or checkpoint that was read from `path`, or raise if we cannot read it."""
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by offline_udrl.")
    if version > FORMAT:
        raise UserError(f"{path} has format {version} and this release reads up to {FORMAT}. Upgrade offline_udrl.")
    return version


def migrate_record(record_type: str, content: Content, version: int) -> Content:
    """Return `content`, a record of format `version`, in the current format."""
    migrate = _RECORD_MIGRATIONS.get(record_type)
    return migrate(content) if migrate and version < FORMAT else content


def _migrate_dataset(content: Content) -> Content:
    # A hash was the content's SHA-256, then "+change" for each change, then "#digest" for an ablation.
    changes = content["hash"].partition("#")[0].split("+")[1:]
    return content | {"changes": changes, "env_code": content.get("code")}


def _migrate_config(content: Content) -> Content:
    method, train = dict(content["method"]), content["train"]
    if "suite" not in content:  # in format 1 these were not settings
        is_transformer = method.get("class") == "DT"
        defaults = {"weight_decay": 1e-4, "gradient_norm": 0.25} if is_transformer else {"weight_decay": 0.0}
        method = {"weight_decay": 0.0, "gradient_norm": None} | defaults | method
        method |= {"sees_goal": True} if is_transformer else {}
        train = {"frames": None} | train
    return content | {
        "name": method.pop("name"),
        "method": method,
        "train": train,
        "training_code": content.get("suite"),
        "external_scores": content.get("external"),
        "budget_factor": content.get("share_of_usual_updates", 1) if content["automatic_updates"] else None,
    }


def _migrate_search(content: Content) -> Content:
    datasets = []
    for label, name in content["datasets"].items():  # a label was "name (key=value, key=value)"
        pairs = re.findall(r"(?:\(|, )(mix|drop_best|fraction)=(.*?)(?=, \w+=|\)$)", label.removeprefix(name))
        datasets.append((name, {key: value if key == "mix" else float(value) for key, value in pairs}))
    return content | {"datasets": datasets}


def _migrate_evaluation(content: Content) -> Content:
    """`complete_evaluation` adds what depends on the run."""
    episodes = {"reset_seed": []} | content["episodes"]
    has_command = episodes["commanded_return"][0] is not None  # the headline's episodes come first
    command_rule = "best_episodes" if has_command else "maximum" if "sweep" in episodes["role"] else "none"
    defaults = {"code": {}, "sampled": not content["settings"]["greedy"], "command_rule": command_rule}
    return defaults | content | {"episodes": episodes}


_RECORD_MIGRATIONS: dict[str, Callable[[Content], Content]] = {
    "dataset": _migrate_dataset,
    "config": _migrate_config,
    "search": _migrate_search,
    "evaluation": _migrate_evaluation,
}


def complete_evaluation(evaluation: Any, method: Content, seed: int) -> Any:
    """Add to an `EvaluationRecord` of format 1 or 2 what follows from its run's `method` and training `seed`."""
    if method.get("class") == "GuardedUDRL" and evaluation.command_rule == "none":
        evaluation = evaluation.model_copy(update={"command_rule": "maximum"})
    if (episodes := evaluation.episodes).reset_seed:
        return evaluation
    count, eval_seed = max(episodes.episode) + 1, evaluation.settings.seed
    seeds = {role: generate_evaluation_seeds(role, count, eval_seed, seed) for role in set(episodes.role)}
    reset_seeds = [seeds[role][index] for role, index in zip(episodes.role, episodes.episode, strict=True)]
    return evaluation.model_copy(update={"episodes": episodes.model_copy(update={"reset_seed": reset_seeds})})


ONLINE_RECORD = "online.json"  # in format 1, an online seed's training and evaluation, outside `runs`


def migrate_online_config(content: Content) -> tuple[Content, Content]:
    """Return the dataset record and the variant record of an online run's config of format 1."""
    env, (batch_size, learning_rate) = content["env"], content["method"].pop("budget")
    dataset = {"name": env["id"], "hash": content["data"] or "", "env": env, "time_limit": env["time_limit"]}
    overrides = {key: value for key, value in content["train"].items() if value is not None}
    train = content["train"] | {"updates": 3000, "batch_size": batch_size, "learning_rate": learning_rate} | overrides
    changes = {"train": train, "automatic_updates": "updates" not in overrides, "created": 0}
    return _migrate_dataset(dataset | {"created": 0}), _migrate_config(content | changes)


def migrate_online_evaluation(config: Content, content: Content) -> Content:
    """Return the evaluation record inside an `ONLINE_RECORD`, whose settings are in the run's `config`."""
    settings = config["eval"] | {"tune_episodes": 0}
    return _migrate_evaluation({"settings": settings, "simulator": None, "episodes": content["episodes"]})


_POLICY_CLASSES = {"MLPPolicy": "Imitation", "GuardedPolicy": "LegacyGuardedUDRL", "TransformerPolicy": "DT"}


def migrate_policy(content: Content, version: int) -> Content:
    """Return `content`, a policy's checkpoint of format `version`, in the current format."""
    if version == 1:
        content = _migrate_weights(content)
    if version < 3:
        weights = {
            name.replace("vision.eyes.", "vision.encoders."): value for name, value in content["weights"].items()
        }
        # A field's function or object had another hash, so it can be matched by name alone.
        content = content | {
            "weights": weights,
            "method": re.sub(r'("named": "[^"]*@)[0-9a-f]{8}"', r'\1"', content["method"]),
        }
    return content


def _migrate_weights(content: Content) -> Content:
    """Format 1 named a class of network, whose MLP layers were (1, inputs, outputs rounded up to a multiple of 16)."""
    if (policy_class := content["kind"]) not in _POLICY_CLASSES:
        raise UserError(f"this policy is a {policy_class}, a network of your own that only release 0.1 can build.")
    design = json.loads(content["design"])
    settings = design.pop("options") if policy_class != "MLPPolicy" else {}
    if policy_class == "GuardedPolicy":
        settings["guard_hidden"], design["bounded"] = settings.pop("hidden"), settings["project"]

    actions, hidden, guard_hidden = design["actions"], design["hidden"], settings.get("guard_hidden", ())
    output_dim = sum(actions["sizes"]) or len(actions["low"]) * (1 if design["continuous"] == "squared" else 2)
    layer_dims = {"layers": [*hidden, output_dim], "gates": hidden, "probe": [2 * output_dim]}
    layer_dims |= {"reach.layers": [*guard_hidden, 3], "timing.layers": [*guard_hidden, 2]}
    weights = {}
    for name, tensor in content["weights"].items():
        if tensor.ndim == 3:
            group, index, parameter_name = re.findall(r"(\D+)\.(?:(\d+)\.)?(weight|bias)", name)[0]
            tensor = tensor[0, :, : layer_dims[group][int(index or 0)]].T
            tensor = tensor[:, 0] if parameter_name == "bias" else tensor
            if group.endswith(".layers"):  # the ReLUs between the layers now have indices too
                name = f"{group.removesuffix('.layers')}.{2 * int(index)}.{parameter_name}"
        weights[name if name.startswith("scale_") else f"networks.policy.{name}"] = tensor
    method = {"class": _POLICY_CLASSES[policy_class], "module": None, "settings": settings}
    return content | {
        "method": json.dumps(method),
        "design": json.dumps(design | {"farthest": None}),
        "weights": weights,
    }
