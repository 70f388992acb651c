"""Enough of the Hub, on loopback, for the real client to push and to download. Weights go by LFS, and are checked."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_dummy_for_tests", "ada"
REPO = r"([\w.-]+/[\w.-]+)"
LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".model", ".png")


@dataclass
class Commit:
    message: str
    files: dict
    sha: str


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": [Commit("initial commit", {}, "0" * 40)]})

    def at(self, revision):
        if revision in self.branches:
            return self.branches[revision][-1]
        found = [commit for commits in self.branches.values() for commit in commits if commit.sha == revision]
        if not found:
            raise Refusal(404, "RevisionNotFound")
        return found[0]


class Refusal(Exception):
    pass


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    @contextlib.contextmanager
    def serving(self):
        self.repos, self.blobs, self.calls = {}, {}, Counter()
        self.failures = {}  # A route's name, and the statuses of its next answers.
        self.failure_headers = {}  # What those answers carry.
        self.before = {}  # A route's name, and what to call before each answer.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def commits(self, name, branch="main"):
        return self.repos[name].branches[branch][1:]

    def files(self, name, branch="main"):
        return self.repos[name].at(branch).files

    def everything_received(self):
        commits = [commit for repo in self.repos.values() for branch in repo.branches.values() for commit in branch]
        return [*(item for commit in commits for item in commit.files.items()), *self.blobs.items()]


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("POST", f"/api/models/{REPO}/branch/(.+)", "branch"),
        ("POST", f"/api/models/{REPO}/preupload/(.+)", "preupload"),
        ("POST", f"/{REPO}.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/lfs/(\w+)", "put"),
        ("POST", f"/api/models/{REPO}/commit/(.+)", "commit"),
        ("GET", f"/api/models/{REPO}/auth-check/write", "may_write"),
        ("GET", f"/api/models/{REPO}/tree/([^/]+)/?(.*)", "tree"),
        ("GET", f"/api/models/{REPO}(?:/revision/(.+))?", "info"),
        ("GET HEAD", f"/{REPO}/resolve/([^/]+)/(.+)", "resolve"),
    )

    def answer(self):
        self.body, self.extra = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        try:
            status, reply = self.route()
        except Refusal as refusal:
            status, code = refusal.args
            reply, self.extra["X-Error-Code"] = {"error": code}, code
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(reply)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self):
        hub = self.server
        for methods, pattern, name in self.ROUTES:
            if self.command in methods and (match := re.fullmatch(pattern, urlsplit(self.path).path)):
                hub.calls[name] += 1
                hub.before.get(name, lambda: None)()
                if hub.failures.get(name):
                    self.extra |= hub.failure_headers
                    raise Refusal(hub.failures[name].pop(0), "Planned failure")
                if self.command == "POST":
                    self.may_write()
                return getattr(self, name)(*(group and unquote(group) for group in match.groups()))
        raise Refusal(404, "No such route")

    def log_message(self, *args):
        pass

    def repo(self, name):
        if name not in self.server.repos:
            raise Refusal(404, "RepoNotFound")
        return self.server.repos[name]

    def may_write(self, name=None):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "Invalid credentials")
        return 200, {}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
        return status, {"url": f"{self.server.url}/{name}"}

    def validate(self):
        return 200, {}

    def branch(self, name, branch):
        self.repo(name).branches.setdefault(branch, [self.repo(name).at("main")])
        return 200, {}

    def preupload(self, name, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LFS_SUFFIXES) else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{blob['oid']}"}}
        return 200, {"objects": objects}

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The file is not the one that was announced")
        self.server.blobs[oid] = self.body
        return 200, {}

    def commit(self, name, branch):
        header, *changes = map(json.loads, self.body.splitlines())
        parent = self.repo(name).at(branch)
        files = dict(parent.files)
        for change in changes:
            kind, value = change["key"], change["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                is_lfs = kind == "lfsFile"
                files[value["path"]] = self.server.blobs[value["oid"]] if is_lfs else base64.b64decode(value["content"])
        sha = hashlib.sha1(parent.sha.encode() + self.body).hexdigest()
        self.repo(name).branches[branch].append(Commit(header["value"]["summary"], files, sha))
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha}

    def info(self, name, revision):
        commit = self.repo(name).at(revision or "main")
        siblings = [{"rfilename": path} for path in commit.files]
        return 200, {"id": name, "sha": commit.sha, "private": self.repo(name).private, "siblings": siblings}

    def tree(self, name, revision, folder):
        files = {path: data for path, data in self.repo(name).at(revision).files.items() if path.startswith(folder)}
        return 200, [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def resolve(self, name, revision, path):
        commit = self.repo(name).at(revision)
        self.extra["X-Repo-Commit"] = commit.sha
        if path not in commit.files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{hashlib.sha1(commit.files[path]).hexdigest()}"'
        return 200, commit.files[path]
