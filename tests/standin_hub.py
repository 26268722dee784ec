"""A stand-in for the Hugging Face hub on loopback, with random weights for timm's smallest networks."""

import contextlib
import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RESNET, VIT = "timm/test_resnet.r160_in1k", "timm/test_vit.r160_in1k"


@functools.cache
def timm_network(name):
    import timm
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = timm.create_model(name.removeprefix("timm/"))
        for parameter in net.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return net.eval()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        import safetensors.torch

        self.server.requests.append(f"{self.command} {self.path}")
        self.server.answering.wait()
        name, _, file = self.path[1:].partition("/resolve/")
        found = name in (RESNET, VIT) and file.endswith("/model.safetensors")
        body = safetensors.torch.save(timm_network(name).state_dict()) if found else b""
        self.send_response(200 if found else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(cache, monkeypatch):
    """Point this process and its children at a new server, and at an empty cache."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answering = [], threading.Event()
        server.answering.set()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_HOME": cache,
            "HF_HUB_CACHE": cache,
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
