"""Run the `udrl` commands and the Python examples of the README and the manual, word for word, at a tiny budget.

Each page gets its own process and directory, with stand-ins for the files and downloads that it names.
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
CAPS = {  # by the class of settings: the most that each field may be
    "Train": {"updates": 5, "batch_size": 8},
    "Eval": {"episodes": 1, "tune_episodes": 0, "checkpoints": 2},
    "Compute": {"workers": 1},
    "Tune": {"trials": 2, "seeds": 1},
    "Collect": {"episodes": 8},
    "Online": {"steps": 400, "warmup": 4, "episodes": 2, "updates": 2},
    "Analysis": {"iterations": 1, "episodes": 50},
    "_CountedSeeds": {"seeds": 1},
}
SMALL_SWEEP = ["dataset=cartpole-mixed", "method=bc", "hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=0"]


def cap_settings() -> None:
    from offline_udrl.core.validation import ValidatedSettings

    check = ValidatedSettings.__post_init__

    def validate_and_cap(self: ValidatedSettings) -> None:
        check(self)
        for name, most in CAPS.get(type(self).__name__, {}).items():
            object.__setattr__(self, name, most if (given := getattr(self, name)) is None else min(given, most))

    ValidatedSettings.__post_init__ = validate_and_cap


def write_stand_ins(text: str) -> None:
    import h5py
    import numpy as np
    import pandas as pd

    import offline_udrl as udrl
    from offline_udrl.sources import presets

    def collect_dataset(env: str, name: str, time_limit: int | None = 20) -> udrl.Dataset:
        return udrl.load_dataset(udrl.collect(udrl.Collect(env=env, policy="random", id=name, time_limit=time_limit)))

    def collect_columns(env: str, name: str) -> dict[str, np.ndarray]:
        data = collect_dataset(env, f"stand-in/{name}-v0", time_limit=None)
        last, terminal = np.isin(np.arange(len(data)), data.stops - 1), data.endings[data.episode_of] == 0
        steps = {"observations": data.observations, "actions": data.actions, "rewards": data.rewards}
        return steps | {"terminals": last & terminal, "timeouts": last & ~terminal}

    files = {"my.hdf5": ("my.hdf5", "Hopper-v4")}
    files["hopper-medium-v2"] = (f"datasets/{presets.PRESETS['hopper-medium-v2'].location}", "D4RLHopper-v0")
    for index, (mention, (path, env)) in enumerate(files.items()):
        if mention in text:
            arrays = collect_columns(env, str(index))
            with h5py.File(path, "w") as file:
                file.update(arrays)
    if "my.csv" in text:
        steps = collect_columns("CartPole-v1", "table")
        table = pd.DataFrame(steps.pop("observations")).add_prefix("obs_").assign(**steps)
        table.to_csv("my.csv", index=False)
        names = {"obs_0": "x", "obs_1": "y", "actions": "u", "rewards": "r"}
        table.drop(columns=["obs_2", "obs_3"]).rename(columns=names).assign(t=np.arange(len(table))).to_parquet(
            "robot.parquet"
        )
    if "mujoco/hopper/medium-v0" in text:
        collect_dataset("Hopper-v5", "mujoco/hopper/medium-v0")
    for name, preset in presets.PRESETS.items():
        if name.startswith("sac-") and (name in text or "+experiment=sac" in text):
            collect_dataset(preset.env, preset.location)


def run_page(page: Path) -> str:
    """What went wrong, if anything."""
    text, output = page.read_text(encoding="utf-8"), io.StringIO()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        os.environ |= {"XDG_CACHE_HOME": directory, "HOME": directory, "OMP_NUM_THREADS": "1"}
        os.chdir(directory)
        if "examples/own_method" in text:
            shutil.copytree(ROOT / "examples/own_method", ".", dirs_exist_ok=True)
        shutil.copytree(ROOT / "results/ours", "results/ours")
        cap_settings()
        from offline_udrl.cli.main import main

        step, names = "making the stand-ins", {}
        try:
            write_stand_ins(text)
            for saved_as, kind, block in re.findall(r"(?:as `(\S+)`.*\n\n)?```(sh|python)\n((?s:.*?))```", text):
                if saved_as:
                    Path(saved_as).write_text(block)
                elif kind == "python":
                    step = block
                    Path(script := "example.py").write_text(block)
                    names = runpy.run_path(script, names, "__main__")
                for step in block.splitlines() if kind == "sh" else ():
                    if step.startswith("udrl "):
                        main(shlex.split(step)[1:] + SMALL_SWEEP * ("submitit_slurm" in step))
                    elif step.startswith("mkdir "):
                        subprocess.run(step, shell=True, check=True)
        except (Exception, SystemExit):
            return f"{page.name} fails at:\n{step}\n{output.getvalue()[-2000:]}\n{traceback.format_exc()}"
    return ""


if __name__ == "__main__":
    pages = [Path(page).resolve() for page in sys.argv[1:]] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        failures = list(filter(None, pool.map(run_page, pages)))
    sys.exit("\n".join(failures) or print(f"the commands of {len(pages)} pages ran"))
