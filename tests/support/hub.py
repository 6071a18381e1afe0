"""A mock of the Hugging Face Hub on a local port."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the requests of a push and a download. `server.repos` maps a repo to its revisions' files."""

    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if self.headers["Authorization"] == "Bearer read-token":
            return self.send_reply(403, {"error": "The token is read-only"})
        if self.headers["Authorization"] != "Bearer mock-token":
            return self.send_reply(401, {"error": "Invalid credentials"})
        if self.path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if self.path == "/api/repos/create":
            repo = f"{lines[0]['organization'] or 'me'}/{lines[0]['name']}"
            status = 409 if repo in self.server.repos else 200
            if status == 200 and (lines[0].get("private") or lines[0].get("visibility") == "private"):
                self.server.private_repos.add(repo)
            self.server.repos.setdefault(repo, {"main": {}})
            return self.send_reply(status, {"url": f"{constants.ENDPOINT}/{repo}"})
        repo, action, branch = self.path.removeprefix("/api/models/").rsplit("/", 2)
        if action == "branch":
            self.server.repos[repo].setdefault(branch, self.server.repos[repo]["main"])
            return self.send_reply(200, {})
        if branch not in self.server.repos[repo]:
            return self.send_reply(404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in lines[0]["files"]]
            return self.send_reply(200, {"files": files})
        added = [line["value"] for line in lines if line["key"] == "file"]
        revisions = self.server.repos[repo]
        files = revisions[branch] | {file["path"]: base64.b64decode(file["content"]) for file in added}
        revisions[branch] = revisions[compute_sha(files)] = files
        return self.send_reply(
            200,
            {"commitUrl": f"{constants.ENDPOINT}/{repo}/commit/{compute_sha(files)}", "commitOid": compute_sha(files)},
        )

    def send_repo_info(self):
        path = self.path.removeprefix("/api/models/").partition("?")[0]
        if (repo := path.removesuffix("/auth-check/write")) not in self.server.repos:
            return self.send_reply(404, X_Error_Code="RepoNotFound")
        if repo != path and self.headers["Authorization"] != "Bearer mock-token":
            return self.send_reply(403, {"error": "The token is read-only"})
        return self.send_reply(200, {"id": repo, "private": repo in self.server.private_repos})

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            return self.send_repo_info()
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if repo not in self.server.repos:
            return self.send_reply(404, X_Error_Code="RepoNotFound")
        revisions = self.server.repos[repo]
        files = next((files for key, files in revisions.items() if revision in (key, compute_sha(files))), None)
        if files is None or name not in files:
            return self.send_reply(404, X_Error_Code="RevisionNotFound" if files is None else "EntryNotFound")
        return self.send_reply(200, files[name], X_Repo_Commit=compute_sha(files), ETag=f'"{compute_sha(files[name])}"')

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.repos, endpoint = {}, f"http://127.0.0.1:{server.server_port}"
        server.private_repos = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # Ignore the environment's value: one above about 24 days overflows the HTTP client's poll timeout.
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setenv("HF_TOKEN", "mock-token")
        yield server.repos
        server.shutdown()


def compute_sha(content):
    return hashlib.sha1(repr(content).encode()).hexdigest()
