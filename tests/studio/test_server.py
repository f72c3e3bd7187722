"""The studio's HTTP responses, and the command that starts it."""

import http.client
import json
import os
import select
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from anchorcomp.cli.main import main

GENERATE_PATH = "gradio_api/call/generate"


def send_request(url, path, method="GET", body=None, **headers):
    """Return the status and the body of the response to `path`, which is appended to `url`."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, parts.path + path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode(errors="replace")


def queue_form(url, **fields):
    """Return the path of the request's event stream."""
    body = json.dumps({"data": [json.dumps({"prompt": "a desert", "seed": 1, "horizon": 0.4} | fields)]})
    _, text = send_request(url, GENERATE_PATH, "POST", body, Content_Type="application/json")
    return f"{GENERATE_PATH}/{json.loads(text)['event_id']}"


def read_last_event(url, stream_path):
    return json.loads(send_request(url, stream_path)[1].rpartition("data: ")[2])[0]


def submit_form(url, **fields):
    return read_last_event(url, queue_form(url, **fields))


def test_every_route_requires_the_token(studio):
    url, _ = studio
    origin, token, _ = url.rsplit("/", 2)
    image_path, stream_path = submit_form(url)["batch"]["images"][0]["url"], queue_form(url)
    paths = ["", "page/studio.js", "adapter", "batches", image_path]
    assert [send_request(url, path)[0] for path in paths] == [200] * len(paths)
    paths += [
        stream_path,
        GENERATE_PATH,
        "references",
        "cancellations/1",
        "controls",
        "gradio_api/startup-events",
    ]
    for prefix in ("", f"{token[:-1]}/", f"{token}x/", "%C3%A9/"):
        for method in ("GET", "POST", "OPTIONS"):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert {send_request(f"{origin}/{prefix}", path, method, **headers)[0] for path in paths} == {401}
    assert send_request(url.rstrip("/"), "")[0] == 307
    assert "batch" in read_last_event(url, stream_path)


def test_only_generated_images_are_served(studio):
    url, session = studio
    private_path = session.directory / "private.txt"
    private_path.write_text("private")
    for path in (
        "images/../private.txt",
        "images/..%2Fprivate.txt",
        f"gradio_api/file={private_path}",
        "config",
    ):
        assert send_request(url, path)[0] == 404
    assert send_request(url, "gradio_api/upload", "POST", b"")[0] == 404


def test_other_origins_are_rejected(studio):
    url, _ = studio
    assert send_request(url, "batches", Origin=url.rsplit("/", 2)[0])[0] == 200
    assert send_request(url, "batches", Host="localhost:9000")[0] == 200
    assert send_request(url, "batches", Origin="http://localhost:1")[0] == 403
    assert send_request(url, "batches", Host="elsewhere.invalid")[0] == 403


def test_request_cannot_name_a_file_to_download(studio):
    url, _ = studio
    body = json.dumps({"data": [{"path": f"{url}page/icon.svg", "meta": {"_type": "gradio.FileData"}}]})
    assert send_request(url, GENERATE_PATH, "POST", body, Content_Type="application/json")[0] == 400


def test_oversized_photo_is_rejected_before_it_is_read(studio):
    status, text = send_request(studio[0], "references", "POST", Content_Length=str(10**9))
    assert status == 413 and "100 MB" in text


def test_cancellation_may_precede_its_request(studio):
    url, session = studio
    batch_count = len(session.batches)
    assert send_request(url, "cancellations/early", "POST")[0] == 200
    assert submit_form(url, request_id="early") == {"error": "Stopped."}
    assert len(session.batches) == batch_count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"horizon": 1.5}, "horizon=1.5 must lie between"),
        ({"tilt": 30}, "tilt"),
        ({"skyline": [0.5]}, "skyline= needs 2"),
        ({"count": 1000}, "1 to 64 images"),
        ({"seed": "soon"}, "seed: "),
        ({"prompt": "a" * 2001}, "at most 2000"),
        ({"refiner": "directory"}, "refiner: "),
        ({"horizon": None, "reference": "absent"}, "Drop it again"),
        ({"subject": {"x": 0.5, "y": 0.5, "width": 0.2, "height": 0.2}}, "not trained to place a subject"),
    ],
)
def test_invalid_form_is_rejected_with_its_cause(studio, fields, message):
    assert message in submit_form(studio[0], **fields)["error"]


def test_command_is_private_whatever_the_environment(start_studio, adapter_of, tmp_path):
    """The proxy is this test's socket, which would receive any outgoing request."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        }
        environment |= {"http_proxy": address, "https_proxy": address, "TMPDIR": str(tmp_path)}
        environment |= {
            "GRADIO_SERVER_NAME": "127.0.0.2",
            "GRADIO_NUM_WORKERS": "1",
            "GRADIO_ROOT_PATH": "/a",
        }
        environment |= {"GRADIO_SHARE": "True", "GRADIO_ANALYTICS_ENABLED": "True"}
        command = [sys.executable, "-m", "anchorcomp", "studio", "--adapter", adapter_of()]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True, umask=0
        ) as process:
            try:
                assert select.select([process.stdout], [], [], 300)[0], "the studio did not start"
                url = process.stdout.readline().split()[-1]
                assert "batch" in submit_form(url)
                server = psutil.Process(process.pid)
                addresses = [entry.laddr.ip for entry in server.net_connections() if entry.status == "LISTEN"]
                assert (addresses, server.children()) == (["127.0.0.1"], [])
                assert urlsplit(url).path.strip("/") not in str((server.cmdline(), server.environ()))
                (directory,) = tmp_path.glob("anchorcomp-studio-*")
                assert directory.stat().st_mode & 0o077 == 0 and not (tmp_path / "gradio").exists()
                assert [path.parents[1] for path in tmp_path.rglob("*.png")] == [directory]
            finally:
                process.terminate()
        assert process.returncode == 0 and not directory.exists()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_port_in_use_is_rejected_before_loading(studio, tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot listen on 127\.0\.0\.1:.*--port"):
        main(["studio", "--adapter", str(tmp_path), "--port", str(urlsplit(studio[0]).port)])


def test_missing_gradio_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    with pytest.raises(SystemExit, match=r"needs Gradio.*\[studio\]"):
        main(["studio", "--adapter", "anywhere"])
