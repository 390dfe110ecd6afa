"""Downloading, caching and verifying checkpoints, against a mock hub on loopback."""

import hashlib
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import reset_sessions
from transformers import AutoModelForCausalLM

import skerry
from checkpoint_support import compute_full_score, edit_json, save_adapter
from skerry.convert.locate import export_model, locate_model
from skerry.models.checkpoint import TOOL_USE_TEMPLATE
from skerry.models.source import ModelSource
from support import SENTENCE, STORED_MODEL, TINY_TEMPLATE, Oracle, approx

DROP = "drop connection"


def compute_commit(directory):
    paths = sorted(filter(Path.is_file, directory.rglob("*")))
    return hashlib.sha1(b"".join(map(Path.read_bytes, paths))).hexdigest()


def set_offline(is_offline):
    constants.HF_HUB_OFFLINE = is_offline
    reset_sessions()


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves each directory of `server.root` as the repository `owner/<directory>`.

    `server.failures` gives a status, or `DROP`, for a file's name or for "*". `server.token` gates them all.
    """

    def do_HEAD(self):
        _, _, repository, _, _, file = self.path.split("/", 5)
        if failure := self.server.failures.get(file) or self.server.failures.get("*"):
            if failure != DROP:
                self.send_error(failure)
            return b""
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return b""
        path = self.server.root / repository / file
        content = path.read_bytes() if path.exists() else b""
        self.send_response(200 if path.exists() else 404)
        if path.exists() or not self.server.mirror:
            self.send_header("X-Repo-Commit", compute_commit(self.server.root / repository))
        if not path.exists() and not self.server.mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        git_sha1 = hashlib.sha1(b"blob %d\0" % len(content) + content)
        self.send_header("ETag", (hashlib.sha256(content) if path.suffix == ".safetensors" else git_sha1).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch):
    """A mock hub with the repository `owner/tiny`, and empty caches."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.root, server.mirror, server.failures = tmp_path / "repositories", False, {}
        server.token = None
        shutil.copytree(tiny_checkpoint, server.root / "tiny")
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert hf_hub_url("owner/tiny", "config.json").startswith("http://127.0.0.1:")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path / "assets")
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))  # Retries.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    set_offline(False)


@pytest.fixture
def exports(monkeypatch):
    """The source of each export. The exporter is mocked, and copies the stored model."""
    sources = []

    def export(source, directory):
        sources.append(source)
        download_snapshot(source.name)
        shutil.copytree(STORED_MODEL, directory)

    monkeypatch.setattr("skerry.convert.export.export_checkpoint", export)
    return sources


def download_snapshot(name):
    """Download every file that an export reads, and return the snapshot directory."""
    checkpoint = ModelSource.find(name).base
    checkpoint.compute_fingerprint()  # It downloads the small files.
    checkpoint.fetch_weight_files()
    return checkpoint.directory


def test_mirror_404_does_not_hide_file_of_another_endpoint(hub, monkeypatch):
    hub.mirror, hub.failures = True, {"chat_template.jinja": 404}
    assert ModelSource.find("owner/tiny").base.fetch_optional("chat_template.jinja") is None
    hub.failures = {}
    template = f"http://localhost:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
    assert ModelSource.find("owner/tiny").base.fetch_optional("chat_template.jinja").read_text() == TINY_TEMPLATE


def follow_advice(error):
    Path(re.search("delete (.*), then", str(error.value))[1]).unlink()


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize("change", ["edit link target", "replace link"])
def test_modified_file_is_rejected_and_advice_fixes_it(hub, file, change):
    path = download_snapshot("owner/tiny") / file
    content = path.read_bytes()
    if change == "replace link":
        path.unlink()
    path.write_bytes(content.replace(b"50256", b"50255") if file.endswith(".json") else content[:-4] + bytes(4))
    with pytest.raises(skerry.ModelError, match=f"{file} is corrupt") as error:
        skerry.load("owner/tiny")
    follow_advice(error)
    assert (download_snapshot("owner/tiny") / file).read_bytes() == content


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_modified_file_is_rejected_with_shipped_graph(file, tmp_path, monkeypatch):
    source = locate_model("gpt2").paths["model.safetensors"].parent
    snapshot = tmp_path / source.relative_to(source.parents[2])
    snapshot.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json"):
        (snapshot / name).symlink_to(shutil.copy(source / name, tmp_path / (source / name).readlink().name))
    (snapshot / "model.safetensors").symlink_to(source / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert locate_model("gpt2").paths["tokenizer.json"].parent == snapshot
    (snapshot / file).write_bytes((source / file).read_bytes().replace(b"50256", b"50255"))
    with pytest.raises(skerry.ModelError, match=f"{file} is corrupt"):
        skerry.load("gpt2")


def test_cache_without_symlinks_is_accepted(hub):
    snapshot = download_snapshot("owner/tiny")
    for path in snapshot.iterdir():
        path.resolve().replace(path)
    set_offline(True)
    assert download_snapshot("owner/tiny") == snapshot


@pytest.mark.parametrize("missing", [["model.safetensors"], ["tokenizer.json", "vocab.json"]])
def test_partial_download_is_reported_offline(hub, missing):
    snapshot = download_snapshot("owner/tiny")
    for file in missing:
        (snapshot / file).unlink()
    set_offline(True)
    with pytest.raises(skerry.ModelError, match=f"download of owner/tiny is incomplete: {missing[0]}"):
        skerry.load("owner/tiny")


@pytest.mark.parametrize("mirror", [False, True])
def test_missing_safetensors_is_not_reported_as_incomplete(hub, mirror):
    hub.mirror = mirror
    (hub.root / "tiny/model.safetensors").rename(hub.root / "tiny/pytorch_model.bin")
    with pytest.raises(skerry.ModelError, match="no safetensors"):
        skerry.load("owner/tiny")


def test_mirror_shards_export_offline_when_all_are_cached(hub, tiny_checkpoint):
    hub.mirror = True
    (hub.root / "tiny/model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(tiny_checkpoint).save_pretrained(hub.root / "tiny", max_shard_size="1MB")
    shard = max(download_snapshot("owner/tiny").glob("model-*"))
    moved_shard = shard.rename(shard.with_name("moved"))
    set_offline(True)
    with pytest.raises(skerry.ModelError, match=f"incomplete: {shard.name}"):
        skerry.load("owner/tiny")
    moved_shard.rename(shard)
    assert compute_full_score("owner/tiny") == approx(Oracle(tiny_checkpoint).log_prob(SENTENCE, " a"))


def test_hub_adapter_tracks_base_and_loads_offline(hub):
    expected = save_adapter(hub.root / "tiny", hub.root / "lora", fan_in_fan_out=True)
    edit_json(hub.root / "lora/adapter_config.json", base_model_name_or_path="owner/tiny")
    assert compute_full_score("owner/lora") == approx(expected)
    before = ModelSource.find("owner/lora").compute_fingerprint()
    set_offline(True)
    assert compute_full_score("owner/lora") == approx(expected)
    set_offline(False)
    (hub.root / "tiny/README.md").write_text("A new commit.")
    assert ModelSource.find("owner/lora").compute_fingerprint() != before


@pytest.mark.parametrize(
    ("file", "failure"),
    [
        ("generation_config.json", 429),
        ("generation_config.json", 503),
        ("chat_template.jinja", 429),
        ("chat_template.jinja", 503),
        ("chat_template.jinja", DROP),
        ("special_tokens_map.json", 403),
    ],
)
def test_download_failure_is_not_treated_as_absence(hub, tmp_path, file, failure):
    (download_snapshot("owner/tiny") / file).unlink()
    hub.failures = {file: failure}
    message = f"{file} of owner/tiny could not be downloaded.*{'Connection' if failure == DROP else failure}"
    with pytest.raises(skerry.ModelError, match=f"(?s){message}"):
        skerry.load("owner/tiny")
    with pytest.raises(skerry.ModelError, match=f"(?s){message}"):
        export_model("owner/tiny", tmp_path / "directory")
    assert not list(tmp_path.rglob("skerry.json"))


def test_gated_model_requires_hf_token(hub, monkeypatch):
    hub.token = "hf_made_up"
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(skerry.ModelError, match="gated or private, set HF_TOKEN"):
        skerry.load("owner/tiny")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert (download_snapshot("owner/tiny") / "model.safetensors").exists()


def test_download_failure_does_not_select_fallback_file(hub):
    (download_snapshot("owner/tiny") / "tokenizer.json").unlink()
    hub.failures = {"tokenizer.json": 503}
    with pytest.raises(skerry.ModelError, match=r"tokenizer\.json of owner/tiny could not be downloaded"):
        ModelSource.find("owner/tiny").base.fetch_file("tokenizer.json", "vocab.json")


def test_offline_export_is_invalidated_by_new_file(hub):
    (download_snapshot("owner/tiny") / "chat_template.jinja").unlink()
    set_offline(True)
    assert locate_model("owner/tiny").generation.chat_template == ""
    set_offline(False)
    files = locate_model("owner/tiny")
    assert files.generation.chat_template == TINY_TEMPLATE
    assert (files.name, files.revision) == ("owner/tiny", compute_commit(hub.root / "tiny"))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("name", ["owner/tiny", "owner/lora"])
def test_cached_model_loads_without_hub(hub, exports, name, mirror):
    hub.mirror = mirror
    (hub.root / "lora").mkdir()
    adapter = '{"peft_type": "LORA", "base_model_name_or_path": "owner/tiny"}'
    (hub.root / "lora/adapter_config.json").write_text(adapter)
    files = locate_model(name)
    for failure in (DROP, 503):
        hub.failures = {"*": failure}
        assert locate_model(name) == files
    set_offline(True)
    assert locate_model(name) == files
    assert len(exports) == 1


def test_exports_cached_by_earlier_versions_are_ignored(hub, exports, tmp_path):
    commit = compute_commit(hub.root / "tiny")
    key = hashlib.sha256(f"owner/tiny {commit}".encode()).hexdigest()
    earlier = [tmp_path / "assets/skerry" / name for name in (f"exported-1/{commit}", f"exported-3/{key}")]
    for directory in earlier:
        shutil.copytree(STORED_MODEL, directory)
    assert locate_model("owner/tiny").paths["body.onnx"].parent not in earlier
    assert [(source.name, source.revision) for source in exports] == [("owner/tiny", commit)]


def test_tool_use_template_is_downloaded_fingerprinted_and_verified(hub):
    (hub.root / "tiny" / TOOL_USE_TEMPLATE).parent.mkdir()
    (hub.root / "tiny" / TOOL_USE_TEMPLATE).write_text("{{ tools }}")
    path = download_snapshot("owner/tiny") / TOOL_USE_TEMPLATE
    fingerprint = ModelSource.find("owner/tiny").compute_fingerprint()
    path.unlink()
    set_offline(True)
    assert ModelSource.find("owner/tiny").compute_fingerprint() != fingerprint
    set_offline(False)
    path.write_text("edited")
    with pytest.raises(skerry.ModelError, match=r"tool_use\.jinja is corrupt") as error:
        skerry.load("owner/tiny")
    follow_advice(error)
    assert (download_snapshot("owner/tiny") / TOOL_USE_TEMPLATE).read_text() == "{{ tools }}"
