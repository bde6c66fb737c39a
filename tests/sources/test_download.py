"""Downloads, against a stand-in for D4RL's host and the Hugging Face hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from writers import d4rl, minari, random_episodes

import offline_udrl as udrl
from offline_udrl.sources.presets import D4RL_RETURNS, PRESETS

FILE, ID = "hopper_medium_replay-v2.hdf5", "mujoco/hopper/medium-v0"
COMMIT = "a" * 40


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.split("?")[0], self.server.files
        self.server.requests.append(path)
        if path.startswith("/api/datasets/farama-minari/mujoco/tree/"):
            listed = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/datasets/farama-minari/mujoco"):
            body = json.dumps(
                {"id": "farama-minari/mujoco", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        else:
            body = files.get(path.split(f"/resolve/{COMMIT}")[-1].lstrip("/"))
        if body is None:
            self.send_error(404)
            return
        self.send_response(200)
        for header in (
            ("Content-Length", len(body)),
            ("X-Repo-Commit", COMMIT),
            ("ETag", hashlib.sha1(body).hexdigest()),
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.server.cut and path.endswith(".hdf5") else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)  # whatever the environment sets
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    episodes = random_episodes([4, 5])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Host)
    server.files = {FILE: Path(d4rl("served.hdf5", episodes)).read_bytes()}
    server.files |= {
        f"hopper/medium-v0/data/{item.name}": item.read_bytes()
        for item in Path(minari("served", episodes), "data").iterdir()
    }
    server.requests, server.cut, server.url = [], False, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def stored():
    return [path for path in Path("datasets").rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["hopper-medium-replay-v2", "minari-hopper-medium", ID])
def test_dataset_is_downloaded_once(host, name):
    assert udrl.load_dataset(name, mirror=host.url).lengths.tolist() == [4, 5]
    host.requests.clear()
    assert len(udrl.load_dataset(name, mirror=host.url)) == 9
    assert not host.requests


def test_only_d4rls_own_files_get_its_references(host):
    values = udrl.load_dataset("hopper-medium-replay-v2", mirror=host.url).info
    assert (values.env.id, values.reference.high, values.d4rl) == ("D4RLHopper-v0", 3234.3, "hopper-medium-replay-v2")
    assert udrl.load_dataset("minari-hopper-medium", mirror=host.url).info.reference is None
    assert udrl.load_dataset("hopper-medium-replay-v2", env="Hopper-v5", mirror=host.url).info.reference is None


@pytest.mark.parametrize("name", ["hopper-expert-v2", "mujoco/hopper/expert-v0", "other/hopper/expert-v0"])
def test_missing_dataset_leaves_nothing(host, name):
    with pytest.raises(udrl.UserError, match=r"dataset\.mirror"):
        udrl.load_dataset(name, mirror=host.url)
    assert host.requests and not stored()


@pytest.mark.parametrize("name", ["hopper-medium-replay-v2", ID])
def test_cut_connection_leaves_nothing_and_a_retry_works(host, name):
    host.cut = True
    with pytest.raises(udrl.UserError, match="download"):
        udrl.load_dataset(name, mirror=host.url)
    assert not stored()
    host.cut = False
    assert len(udrl.load_dataset(name, mirror=host.url)) == 9


def test_half_filled_folder_is_downloaded_again(host):
    shutil.copytree("served", f"datasets/{ID}")
    Path(f"datasets/{ID}/data/main_data.hdf5").unlink()
    assert len(udrl.load_dataset(ID, mirror=host.url)) == 9


def test_what_d4rl_and_minari_already_hold_is_reused(host):
    shutil.copytree("served", Path.home() / ".minari/datasets" / ID)
    (Path.home() / ".d4rl/datasets").mkdir(parents=True)
    shutil.copy("served.hdf5", Path.home() / ".d4rl/datasets" / FILE)
    assert [len(udrl.load_dataset(name, mirror=host.url)) for name in (ID, "hopper-medium-replay-v2")] == [9, 9]
    assert not host.requests


def test_presets_spell_ids_as_their_projects_do():
    locations = {preset.location for preset in PRESETS.values()}
    assert {
        "walker2d_medium_expert-v2.hdf5",
        "D4RL/pointmaze/umaze-v2",
        "D4RL/antmaze/large-play-v1",
        "D4RL/door/human-v2",
    } <= locations


def test_id_may_name_its_owner_on_the_hub(host):
    assert len(udrl.load_dataset(f"hf://farama-minari/{ID}", mirror=host.url)) == 9
    with pytest.raises(udrl.UserError, match="cannot be downloaded"):  # it is not taken for the one above
        udrl.load_dataset(f"hf://someone/{ID}", mirror=host.url)
    assert "/someone/mujoco" in host.requests[-1]


def test_download_is_compared_with_the_figures_published_for_it(host, monkeypatch):
    data = udrl.load_dataset("hopper-medium-replay-v2", mirror=host.url)
    assert "not the file that D4RL published, which has 402,000 steps" in data.info.caveats[0]
    returns = data.returns if data.complete[-1] else data.returns[:-1]
    monkeypatch.setitem(D4RL_RETURNS, "hopper-medium-replay-v2", (9, returns.mean(), returns.min(), returns.max()))
    assert not udrl.load_dataset("hopper-medium-replay-v2").info.caveats


def test_remote_on_another_host_is_not_taken_for_a_hugging_face_owner(host, monkeypatch):
    monkeypatch.setenv("MINARI_REMOTE", "gcp://my-bucket")
    with pytest.raises(udrl.UserError, match=f"minari download {ID}"):
        udrl.load_dataset(ID, mirror=host.url)
    assert not host.requests
    monkeypatch.delenv("MINARI_REMOTE")
    udrl.load_dataset(ID, mirror=host.url)
    monkeypatch.setenv("MINARI_REMOTE", "gcp://my-bucket")
    assert len(udrl.load_dataset(ID)) == 9  # a local copy needs no remote
