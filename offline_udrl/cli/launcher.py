"""The submitit executor that `hydra/launcher=...` and the `hydra.launcher.*` settings describe."""

import dataclasses
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from offline_udrl.cli.config import Request
from offline_udrl.core.errors import UserError, require
from offline_udrl.store.store import Store

DEFAULT_REQUEUE_COUNT = 20
_CLUSTERS = {"SlurmLauncher": "slurm", "LocalLauncher": "local"}


def create_executor(request: Request, out: Path) -> Any:
    """Return the executor, with its logs under `out`, or None if the jobs are to run on this machine."""
    config = request.base_config.hydra
    if (launcher_class := config.launcher._target_.rpartition(".")[2]) == "BasicLauncher":
        return None
    if launcher_class not in _CLUSTERS:
        raise UserError(f"{launcher_class} is not supported. Use hydra/launcher=submitit_slurm or submitit_local.")
    config.sweep.dir = str(Store(out).choose_launcher_directory().resolve()).replace("${", "\\${")
    plugin = require("hydra_plugins.hydra_submitit_launcher.config", extra="slurm", what="a launcher")
    common_keys = {field.name for field in dataclasses.fields(plugin.BaseQueueConf)}  # those of every cluster
    parameters: Any = OmegaConf.to_container(config.launcher, resolve=True)
    del parameters["_target_"]
    cluster, log_directory = _CLUSTERS[launcher_class], parameters.pop("submitit_folder")
    settings = {key if key in common_keys else f"{cluster}_{key}": value for key, value in parameters.items()}
    # Hydra's default of 0 would never requeue a job that reaches its time limit.
    requeue_count = settings.pop(key := f"{cluster}_max_num_timeout", 0)
    is_explicit = "hydra.launcher.max_num_timeout" in request.overrides
    fixed = {key: requeue_count if requeue_count or is_explicit else DEFAULT_REQUEUE_COUNT}
    try:
        executor = require("submitit", extra="slurm", what="a launcher").AutoExecutor(log_directory, cluster, **fixed)
        executor.update_parameters(**settings)
    except (RuntimeError, NameError, ValueError) as error:
        raise UserError(f"the launcher failed: {str(error).strip().splitlines()[0]}") from error
    return executor
