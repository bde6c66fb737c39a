"""The command line as a user meets it: settings, their own files, and a launcher."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from processes import run_udrl
from toys import SMALL_OVERRIDES, get_cli_error, run_cli, write_dataset_file

import offline_udrl as udrl
from offline_udrl.cli.config import Request
from offline_udrl.cli.main import CONF, VERBS
from offline_udrl.cli.sections import parse_sections
from offline_udrl.cli.targets import create_method
from offline_udrl.core.settings import Source
from offline_udrl.sources.presets import PRESETS
from offline_udrl.tabular.analysis import Analysis, Problem

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_method"


def expand_sweep(*arguments, verb="run"):
    return Request(verb, arguments, CONF, None).expand_sweep()


def parse_config(config):
    sections = parse_sections("run", config)
    return sections | {"method": create_method(config["method"]), "seeds": int(config["seeds"])}


def test_default_run_reaches_best_return_and_tracks_commands(capsys):
    run_cli("run", "seeds=1", "method=bc,udrl", "train.hidden=[64,64]", "eval.episodes=5", "compute.workers=1")
    out = Path("results/cartpole-mixed")
    summary = pd.read_csv(out / "summary.csv").set_index("method")
    assert summary.loc["udrl", "mean_return"] > 490
    assert summary.loc["udrl", "tracking_error"] < 0.1 and summary.loc["udrl", "slope"] == pytest.approx(1, abs=0.2)
    assert set(pd.read_csv(out / "episodes.csv")["role"]) == {"headline", "sweep"}
    assert all(
        (out / name).stat().st_size for name in ("table.tex", "table.md", "command_curves.pdf", "command_curves.png")
    )
    assert "UDRL" in capsys.readouterr().out


@pytest.mark.parametrize("verb", VERBS)
def test_help_lists_every_setting(verb, capsys):
    run_cli(verb, "--help")
    text = capsys.readouterr().out
    config = expand_sweep("method=bc")[0] if verb == "run" else expand_sweep(verb=verb)[0]
    assert all(
        f"{key}:" in text
        for name, section in config.items()
        if name != "method" and isinstance(section, dict)
        for key in section
    )


def test_invalid_setting_is_rejected_before_torch_is_imported():
    script = (
        "import sys; sys.modules['torch'] = None; from offline_udrl.cli.main import main; main(['run', 'seeds=few'])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.startswith("error: seeds='few'") and not process.stdout


def test_config_defaults_equal_dataclass_defaults():
    config = (
        expand_sweep("method=bc")[0]
        | expand_sweep(verb="collect")[0]
        | expand_sweep(verb="tabular")[0]
        | {"online": expand_sweep(verb="online")[0]["online"]}
    )
    classes = (Source, udrl.Train, udrl.Eval, udrl.Compute, udrl.Style, udrl.Collect, udrl.Online, Problem, Analysis)
    for cls in classes:
        section = config[cls.section.rstrip(".")]
        assert section.keys() == {field.name for field in dataclasses.fields(cls)} and cls.parse(section) == cls()
    for config in expand_sweep("method=bc,filtered_bc,rwr,rvs,rcp,udrl,udrl_guarded,gcsl,dt,cql,iql,td3_bc"):
        assert (method := create_method(config["method"])) == type(method)()


@pytest.mark.parametrize(
    ("name", "jobs"), [("builtin", 63), ("d4rl_locomotion", 63), ("minari_mujoco", 63), ("ablation", 10), ("goals", 3)]
)
def test_each_experiment_composes(name, jobs):
    sources = [parse_config(config)["dataset"].source for config in expand_sweep(f"+experiment={name}")]
    assert len(sources) == jobs and set(sources) <= set(PRESETS)


def test_decision_diffuser_experiment_has_the_published_sizes():
    (config,) = map(parse_config, expand_sweep("+experiment=decision_diffuser_paper"))
    method, train = config["method"], config["train"]
    assert (method.name, method.plan, method.unet, train.updates) == ("decision_diffuser", 100, (128, 512, 1024), 10**6)


def test_command_line_overrides_experiment_sweep():
    (config,) = expand_sweep("+experiment=builtin", "dataset.source=my data (1) é.hdf5", "method=udrl", "seeds=2")
    assert (config["dataset"]["source"], config["method"]["name"], config["seeds"]) == ("my data (1) é.hdf5", "udrl", 2)


def test_method_setting_sweeps_only_methods_with_that_field():
    assert [
        config["method"].get("fraction") for config in expand_sweep("method=bc,filtered_bc", "method.fraction=0.1,0.5")
    ] == [None, 0.1, 0.5]


@pytest.mark.parametrize("methods", ["udrl", "udrl,iql"])
def test_builtin_method_fields_are_overridable(methods):
    configs = expand_sweep(
        f"method={methods}", "method.learning_rate=1e-3", "method.batch_size=7", "method.shuffled=true"
    )
    instances = [create_method(config["method"]) for config in configs]
    assert {(method.learning_rate, method.batch_size) for method in instances} == {(1e-3, 7)} and instances[0].shuffled


def test_user_method_field_absent_from_yaml_can_be_swept():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    Path("conf/method/bare.yaml").write_text("_target_: above_average.AboveAverage")
    assert [config["method"].get("margin") for config in expand_sweep("method=bc,bare", "method.margin=0,1")] == [
        None,
        0,
        1,
    ]
    assert "Did you mean margin" in get_cli_error("run", "method=bare", "method.margn=0")


@pytest.mark.parametrize(("envs", "expected"), [("X,Y", "aX bY"), ("X", "aX bX"), ("X,Y,Z", "aX aY aZ bX bY bZ")])
def test_sources_are_zipped_with_equally_many_environments(envs, expected):
    configs = expand_sweep("dataset.source=a,b", f"dataset.env={envs}", "method=bc")
    assert [config["dataset"]["source"] + config["dataset"]["env"] for config in configs] == expected.split()


@pytest.mark.parametrize("name", ["a_b & 50% #1 <x>", "it's ${HOME}", "a\\b, c=d"])
def test_dataset_name_is_not_parsed_by_hydra(name):
    assert expand_sweep(f"dataset.name={name}", "method=bc")[0]["dataset"]["name"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnu"], "Did you mean run"),
        (["run", "train.update=5"], "Did you mean train.updates"),
        (["run", "+train.update=5"], "no setting train.update"),
        (["run", "train.updates=1.5"], "train.updates=1.5"),
        (["run", "seeds=true"], "seeds=True"),
        (["run", "seeds=0"], "greater than or equal to 1"),
        (["run", "--seeds", "3"], "key=value"),
        (["run", "data.hdf5"], "dataset.source=data.hdf5"),
        (["run", "eval.commands=[1,"], "cannot parse"),
        (["run", "method=udlr"], "Did you mean udrl"),
        (["run", "method.learning_rate=1,2", "train.learning_rate=3"], "would replace method.learning_rate"),
        (["run", "hydra/launcher=joblib"], "Use submitit_slurm"),
        (["run", "method.name=Ours"], "would rename every"),
        (["run", "method.fration=1"], "Did you mean fraction"),
        (["run", "method=filtered_bc", "method.fraction=10"], "method.fraction=10"),
        (["run", "+experiment=bultin"], "Did you mean builtin"),
        (["run", "dataset=hopper-medum-v2"], "Did you mean hopper-medium-v2"),
        (["run", "dataset.source=absent.hdf5"], "no file"),
        (["run", "dataset.source=toy.hdf5", "dataset.env=Cartpole-v1"], "Did you mean CartPole-v1"),
        (["run", "dataset.source=toy.hdf5", "dataset.env=toys:Cue-v0", "method=gcsl"], "eval.goal"),
        (["report", "out=nowhere"], "no runs in nowhere"),
        (["report", "method=bc"], "no setting method"),
        (["tabular", "mdp.alpha=2"], "mdp.alpha=2"),
    ],
)
def test_invalid_argument_gives_a_specific_error(arguments, message):
    write_dataset_file()
    assert message in get_cli_error(*arguments)
    assert not Path("results").exists()


CLEAN = "# @package _global_\nseeds: 2\ndataset:\n  name: Café\ntrain:\n  updates: 100000\n"


def write_experiment(content):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return "+experiment=mine"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("100000", "1e5"),
        CLEAN.replace("100000", '"1e5"').replace("2", "'2'"),
        CLEAN.replace("100000", "100_000"),
        CLEAN.replace("# @package _global_\n", "---\n"),
        CLEAN + "method: [bc, filtered_bc, rwr, udrl]\n",
    ],
)
def test_yaml_encodings_and_number_formats_give_the_same_config(content):
    expected = [parse_config(config) for config in expand_sweep("seeds=2", "dataset.name=Café", "train.updates=100000")]
    assert [parse_config(config) for config in expand_sweep(write_experiment(content))] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("seeds", "seed"), "no setting seed. Did you mean seeds"),
        (CLEAN.replace("updates", "updats"), "no setting train.updats"),
        (CLEAN.replace("100000", "100,000"), "train.updates='100,000'"),
        (CLEAN.replace("  updates", "\tupdates"), "line 6"),
        (CLEAN + "seeds: 3\n", "duplicate key"),
        (CLEAN + "eval: 5\n", "eval should hold keys"),
        (CLEAN + "eval.episodes: 5\n", "Indent nested keys"),
    ],
)
def test_invalid_yaml_gives_a_specific_error(content, message):
    assert message in get_cli_error("run", write_experiment(content))


def test_user_method_and_dataset_run_through_submitit():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    arguments = [
        "run",
        "+experiment=paper",
        "method=bc,above_average",
        *write_dataset_file(),
        "dataset=my_cartpole",
        *SMALL_OVERRIDES,
        "compute.workers=1",
    ]
    run_udrl(*arguments, "hydra/launcher=submitit_local").check_returncode()
    summary = pd.read_csv("results/My-CartPole/summary.csv")
    assert summary[["dataset", "method", "n_seeds"]].to_numpy().tolist() == [
        ["My CartPole", "bc", 2],
        ["My CartPole", "above_average", 2],
    ]
    assert summary["normalised_score"].tolist() == pytest.approx((summary["mean_return"] / 5).tolist())
    assert len(list(Path("results").rglob("*_result.pkl"))) == 2
