"""Write a tiny sample of all that a release stores, with what that release reports and how its policies act.

Run it with the release installed, in an empty directory: python make_sample.py format-3
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import offline_udrl as udrl

RETURN_METHODS = "bc,filtered_bc,rwr,rvs,rcp,udrl,udrl_concatenated,udrl_no_horizon,udrl_shuffled,udrl_guarded,dt"
RETURN_METHODS += ",cql,iql,td3_bc,udrl_flow,decision_diffuser"
SMALL_OVERRIDES = ["seeds=1", "train.updates=30", "train.hidden=[8,8]", "eval.episodes=1", "eval.tune_episodes=1"]
EXPECTED_TABLES = ("summary.csv", "trials.csv")


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "offline_udrl", *arguments], check=True)


def run_training(*arguments):
    run_command(*arguments, "compute.workers=1")


def get_actions(run_directory, greedy):
    """The actions for 8 synthetic observations and rewards, under a low, a high and the default command."""
    agent = udrl.load_policy(run_directory, greedy=greedy)
    observation_dim, actions = agent.policy.design.layout.width, []
    for desired_return in (-500, 15, None):
        rng = np.random.default_rng(0)
        agent.reset(desired_return, goal=[0.5] * observation_dim, seed=3)
        actions += [np.ravel(agent.act(rng.normal(size=observation_dim), rng.normal())).tolist() for _ in range(8)]
    return actions


def balance_pole(observation, desired_return):
    return int(observation[2] + 0.5 * observation[3] > 0 and desired_return > 0)


if __name__ == "__main__":
    paths = {}
    for env_id, observation_dim in (("CartPole-v1", 4), ("Pendulum-v1", 3)):
        paths[env_id] = udrl.collect(udrl.Collect(env=env_id, episodes=12, time_limit=25, noise=(0, 1)))
        arguments = ["run", f"dataset.source={paths[env_id]}", "out=sample/offline", *SMALL_OVERRIDES]
        run_training(*arguments, f"method={RETURN_METHODS}", "method.width=8", "method.layers=2", "method.context=3")
        run_training(*arguments, "method=gcsl,eudrl,bc_no_goal", f"eval.goal=[{','.join('0' * observation_dim)}]")
    evaluation = udrl.Eval(episodes=1, tune_episodes=1)
    udrl.score(balance_pole, paths["CartPole-v1"], name="Scripted", evaluation=evaluation, out="sample/offline")
    run_training(
        "online", "online.steps=1500", "online.updates=3", "out=sample/online", *SMALL_OVERRIDES[1:], "seeds=2"
    )

    search = ["method=rwr,udrl", "tune.trials=3", "tune.seeds=1", "eval.checkpoints=2", "out=sample/search"]
    run_training("tune", f"dataset.source={paths['Pendulum-v1']}", *search, *SMALL_OVERRIDES)
    shutil.copytree("sample/search", "sample/packed")
    run_command("report", "out=sample/packed", "pack=true")
    for name in ("runs", "trials"):
        shutil.rmtree(f"sample/packed/{name}")

    expected = {"actions": {}, "sampled": {}}
    for policy in sorted(Path("sample").rglob("policy.pt")):
        name = policy.parent.relative_to("sample").as_posix()
        expected["actions"][name] = get_actions(policy, greedy=True)
        if "cartpole" in name.lower() or "cql" in name:
            expected["sampled"][name] = get_actions(policy, greedy=False)
    Path("sample/expected.json").write_text(json.dumps(expected))
    for file in Path("sample").rglob("*"):
        if file.is_file() and file.suffix not in (".json", ".pt", ".xz") and file.name not in EXPECTED_TABLES:
            file.unlink()
    shutil.make_archive(sys.argv[1], "xztar", "sample")
