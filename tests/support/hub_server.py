"""A stand-in for the Hugging Face hub on loopback, which the real huggingface_hub talks to. It has owner/repo."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from gemma3n.convert.hub import transport


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = {}, {}
        self.refusal = None  # (status, error code), for every request
        self.cut = ()  # files whose metadata is given, and then not their contents
        self.requests, self.fetched = 0, []
        self.other_commits = {}  # the one commit of each further repository
        self.ranged_bytes, self.range_budget = 0, float("inf")  # beyond the budget, an answer breaks off
        self.ignores_ranges = False
        self.longest_range = float("inf")  # a longer answer breaks off there
        self.busy = ()  # the numbers of the requests that get a 503, counted from 1
        self.token_problem = None  # why every request with a token is refused

    def commit(self, files, branch="main"):
        """`files` maps names to bytes, and is all that the commit holds."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs[branch] = files, commit
        return commit


@contextmanager
def serving(cache, monkeypatch):
    with Hub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(transport, "RETRY_WAITS", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # `serving` restores it


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests += 1
        if hub.requests in hub.busy:
            return self._answer(503, {}, b"")
        if hub.token_problem and "Authorization" in self.headers:
            return self._answer(401, {"X-Error-Message": hub.token_problem}, b"")
        other = next((repo for repo in hub.other_commits if f"/{repo}/" in f"{path}/"), None)
        path = path.replace(other, "owner/repo") if other else path
        listing = re.fullmatch(r"/api/models/owner/repo(?:/revision/(.+))?", path)
        download = re.fullmatch(r"/owner/repo/resolve/([^/]+)/(.+)", path)
        if hub.refusal or not (listing or download):
            return self._refuse(*hub.refusal or (401, "RepoNotFound"))
        revision = unquote((listing or download)[1] or "main")
        commit = hub.refs.get(revision) or next((each for each in hub.commits if each.startswith(revision)), None)
        commit = hub.other_commits.get(other, commit)
        if commit is None:
            return self._refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if listing:
            siblings = [
                {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return self._answer(200, {}, json.dumps({"id": "owner/repo", "sha": commit, "siblings": siblings}).encode())
        name = unquote(download[2])
        if (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and not hub.ignores_ranges:
            data = files[name][int(span[1]) : int(span[2]) + 1]
            sent = min(len(data), hub.range_budget - hub.ranged_bytes, hub.longest_range)
            hub.ranged_bytes += sent
            bounds = f"bytes {span[1]}-{int(span[1]) + len(data) - 1}/{len(files[name])}"
            return self._answer(206, {"Content-Length": len(data), "Content-Range": bounds}, data[:sent])
        if self.command == "GET":
            if name in hub.cut:
                return self._refuse(403, "Cut")
            hub.fetched.append(name)
        return self._answer(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]
        )

    do_HEAD = do_GET

    def _refuse(self, status, code):
        self._answer(status, {"X-Error-Code": code}, b"")

    def _answer(self, status, headers, body):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
