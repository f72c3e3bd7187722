"""An adapter as one file, and `push` and loading through the real client against a local hub."""

import base64
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import anchorcomp
from anchorcomp.compose.loading import load_adapter
from anchorcomp.sampling.metadata import read_metadata
from anchorcomp.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("change_directory")


class HubHandler(BaseHTTPRequestHandler):
    """Serves the repository ansel/thirds. `server.commits` maps each commit's hash to its files."""

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"{constants.ENDPOINT}/ansel/thirds"
        if self.headers["Authorization"] != "Bearer hf_test":
            self.send_content({"error": "Invalid token"}, 401)
        elif self.path == "/api/repos/create":
            server.visibility = server.visibility or json.loads(body)["visibility"]
            self.send_content({"url": url}, 409 if server.commits else 200)
        elif self.path == "/api/validate-yaml":
            self.send_content({})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_content(
                {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]}
            )
        else:
            entries = [
                entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"
            ]
            files = {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
            commit = hashlib.sha1(body).hexdigest()
            server.commits[commit] = [{}, *server.commits.values()][-1] | files
            self.send_content({"commitUrl": f"{url}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        match = re.fullmatch(r".*/ansel/thirds(?:/(\w+)/([^/]+)/?(.*))?", unquote(urlsplit(self.path).path))
        action, revision, name = match.groups()
        commit = [*self.server.commits][-1] if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            self.send_content({}, 404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            self.send_content(
                [
                    {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for path, data in files.items()
                ]
            )
        elif action == "resolve":
            self.send_content(
                files[name], 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
            )
        else:
            self.send_content({"id": "ansel/thirds", "sha": commit})

    do_HEAD = do_GET

    def send_content(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits, server.visibility, endpoint = {}, None, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_weights_file_alone_generates_the_same_image(run_command, run_draw, adapter_of, base_of):
    run_draw("--horizon 0.3 --steps 1 --out first.png")
    shutil.copy(adapter_of() / "adapter.safetensors", "thirds.safetensors")
    assert "It is identical" in run_command("--again first.png --adapter thirds.safetensors")[1]
    assert read_metadata(Path("picture.png"))["adapter"] == "./thirds.safetensors"
    assert load_adapter("thirds.safetensors").config == load_adapter(adapter_of()).config


def test_invalid_file_is_rejected_by_name(adapter_of):
    source = adapter_of() / "adapter.safetensors"
    with safe_open(source, "pt") as file:
        content = json.loads(file.metadata()["anchorcomp"])
    save_file(load_file(source), "newer.safetensors", {"anchorcomp": json.dumps(content | {"version": 99})})
    save_file({"weight": torch.zeros(1)}, "lora.safetensors")
    Path("cut.safetensors").write_bytes(source.read_bytes()[:-1])
    for name, message in (
        ("newer", "has format version 99"),
        ("lora", "holds no configuration"),
        ("cut", "is damaged"),
        ("models/absent", "does not exist"),
    ):
        with pytest.raises(UserError, match=rf"{name}\.safetensors {message}"):
            load_adapter(f"{name}.safetensors")


def test_pushed_adapter_has_a_card_and_loads_by_revision_and_subfolder(
    hub, run_command, adapter_of, base_of, pipe_of
):
    status, output = run_command(f"{adapter_of()} ansel/thirds --license mit --samples 2", "push")
    ((first_commit, files),) = hub.commits.items()
    assert (status, hub.visibility) == (0, "private") and f"/commit/{first_commit}" in output
    assert sorted(files) == [
        "README.md",
        "adapter.json",
        "adapter.safetensors",
        "samples/1.png",
        "samples/2.png",
    ]
    card = ModelCard(files["README.md"].decode())
    assert card.data.license == "mit"
    for text in (
        "pip install .\n",
        "(samples/2.png)",
        'attach(pipe, "ansel/thirds"',
        "finds a horizon in",
    ):
        assert text in card.text
    assert json.loads(files["adapter.json"])["base"] == "./base"

    assert "states no licence" in run_command(f"{adapter_of('paper')} ansel/thirds --samples 0", "push")[1]
    run_command(
        f"{adapter_of('residual')}/adapter.safetensors ansel/thirds --samples 0 --subfolder v2", "push"
    )
    assert not load_adapter("ansel/thirds").follows_skyline
    assert load_adapter("ansel/thirds", revision=first_commit).follows_skyline
    assert anchorcomp.attach(
        pipe_of(), "ansel/thirds", subfolder="v2"
    )._attachment.adapter.module.shapes.residual
    run_command(
        f"ocean --adapter ansel/thirds --revision {first_commit} --base {base_of()} --skyline 0.3,0.6"
    )
    assert "It is identical" in run_command("--again picture.png --out again.png")[1]
    for options, message in (
        ({"revision": "v9"}, "has no revision v9"),
        ({"subfolder": "v3"}, "has no v3/adapter"),
    ):
        with pytest.raises(UserError, match=message):
            load_adapter("ansel/thirds", **options)


def test_rejected_token_is_explained_and_a_dry_run_keeps_the_adapters_card(
    hub, run_command, adapter_of, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    monkeypatch.setattr(HubHandler, "do_GET", lambda handler: handler.send_content({}, 401))
    assert "hf auth login" in run_command(f"{adapter_of()} ansel/thirds --samples 0", "push")[0]
    Path(shutil.copytree(adapter_of(), "mine"), "README.md").write_text("---\nlicense: mit\n---\nError 0.012")
    assert run_command("mine ansel/thirds --samples 0 --dry-run files", "push")[0] == 0
    card = ModelCard(Path("files/README.md").read_text())
    assert card.data.license == "mit" and "Error 0.012" in card.text and "pip install" in card.text
    assert not hub.commits
