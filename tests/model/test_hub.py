"""Names and revisions, against a small hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mindcraft_tl as mc
from mindcraft_tl.model.identity import provenance

COMMIT = "2b" * 20


def handler(folder):
    """lab/new holds `folder` at main and step10; lab/old was renamed to it; lab/gated is gated."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            if "lab/old" in self.path:
                return self.answer(307, Location=self.path.replace("lab/old", "lab/new"))
            if self.path.startswith("/api/models/lab/new"):
                return self.answer(404, error="EntryNotFound")
            if repository != "lab/new":
                return self.answer(401, error="GatedRepo" if repository == "lab/gated" else "RepoNotFound")
            if revision not in ("main", "step10", COMMIT):
                return self.answer(404, error="RevisionNotFound")
            if not (folder / name).is_file():
                return self.answer(404, error="EntryNotFound")
            content = (folder / name).read_bytes()
            return self.answer(200, content, ETag=hashlib.sha1(content).hexdigest())

        do_HEAD = do_GET

        def answer(self, status, content=b"", error="", **headers):
            self.send_response(status)
            headers |= {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "Content-Length": str(len(content))}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    return Hub


@pytest.fixture(autouse=True)
def hub(tiny_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(tiny_folder("llama"))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path),
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        yield
        server.shutdown()


def test_a_renamed_repository_is_followed_and_then_found_offline(tiny_folder, monkeypatch):
    made_by = provenance(mc.load("lab/old", revision="step10"))
    assert (made_by.model, made_by.revision, made_by.adapter) == ("lab/old", COMMIT, None)
    assert made_by.same_weights(provenance(mc.load(tiny_folder("llama"))))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert provenance(mc.load("lab/old", revision="step10")) == made_by
    with pytest.raises(ValueError, match="Revision 'step20' of 'lab/old' is not in the cache"):
        mc.load("lab/old", revision="step20")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("lab/new", "step20", "'lab/new' has no revision 'step20'"),
        ("lab/old", "step20", "'lab/old' has no revision 'step20'"),
        ("lab/new", 10, "as a string, not 10"),
        ("lab/none", "step10", "Cannot find or read the model 'lab/none'"),
        ("lab/gated", None, r"is gated\. Accept its licence.*hf auth login"),
    ],
)
def test_a_refusal_names_its_cause(name, revision, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.load(name, revision=revision)


def test_a_folder_has_no_revision(tiny_folder):
    with pytest.raises(ValueError, match="is a folder, which has no revision 'step10'"):
        mc.load(tiny_folder("llama"), revision="step10")
