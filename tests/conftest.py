import os
from pathlib import Path

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
}

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Each test has its own working directory, home and cache, and no dataset hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path.parent / "matplotlib"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("MINARI_DATASETS_PATH", "D4RL_DATASET_DIR", "MINARI_REMOTE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def empty_figure_files(monkeypatch):
    """A report still plots its figures, but skips their layout and encoding, which take most of its time."""
    monkeypatch.setattr("offline_udrl.report.results.render_figure", lambda figure, stem: {f"{stem}.png": b""})


@pytest.fixture
def real_files():
    if not (SHARED / "real-files").is_dir():
        pytest.skip("other people's datasets are not here")
    return SHARED / "real-files"
