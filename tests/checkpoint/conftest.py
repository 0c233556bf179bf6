import hashlib
import logging
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from swin_det.model_zoo import DETECTORS


@pytest.fixture
def info_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("swin_det"), "propagate", True)
    caplog.set_level(logging.INFO, "swin_det")
    return caplog


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.root` at `server.url` and lists what was asked for, into an empty cache."""
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    root, requests = tmp_path / "served", []
    root.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as httpd:
        httpd.root, httpd.requests = root, requests
        httpd.handler_class = Handler
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("SWIN_DET_MIRROR", httpd.url)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def publish_as_coco(server, monkeypatch):
    """Return a function that serves a checkpoint as the zoo's "coco" and returns its entry."""

    def publish_checkpoint(checkpoint):
        path = server.root / "unpublished.pth"
        torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
        file_name = f"narrow_1_2-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
        path.rename(server.root / file_name)
        detector = replace(DETECTORS["coco-swin-t-3x"], file_name=file_name)
        monkeypatch.setitem(DETECTORS, detector.name, detector)
        return detector

    return publish_checkpoint


@pytest.fixture
def disconnect_mirror(server, monkeypatch):
    """Return a function that points the zoo at a closed port, or at one that never responds."""
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))

        def set_mirror(is_listening=False):
            if is_listening:
                endpoint.listen()
            monkeypatch.setenv("SWIN_DET_MIRROR", f"http://127.0.0.1:{endpoint.getsockname()[1]}")

        yield set_mirror
