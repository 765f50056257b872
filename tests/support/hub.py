"""A small double of the Hugging Face Hub, which faces the real client."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote

import pytest
import yaml
from huggingface_hub import constants

from tests.support.web import website

TOKEN = "hf_" + "tEsT" * 8
_LARGE = ".safetensors", ".parquet"
_REPO = r"(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)"
_PREFIXED = r"(?:(?P<kind>dataset)s/)?(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "whoami": r"/api/whoami-v2",
    "create": r"/api/repos/create",
    "validate": r"/api/validate-yaml",
    "put": r"/storage/(?P<oid>\w+)",
    **{step: rf"/api/{_REPO}/{step}/(?P<revision>[^/]+)" for step in ("preupload", "commit", "tag")},
    "tree": rf"/api/{_REPO}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?",
    "paths": rf"/api/{_REPO}/paths-info/(?P<revision>[^/]+)",
    "xet_token": rf"/api/{_REPO}/xet-write-token/(?P<revision>[^/]+)",
    "info": rf"/api/{_REPO}(?:/revision/(?P<revision>[^/]+))?",
    "batch": rf"/{_PREFIXED}\.git/info/lfs/objects/batch",
    "resolve": rf"/{_PREFIXED}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


@dataclass
class Repository:
    private: bool
    commits: list = field(default_factory=lambda: [{".gitattributes": b"*.safetensors filter=lfs\n"}])
    tags: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[-1]

    def sha(self, index=-1):
        return hashlib.sha1(repr(self.commits[: index % len(self.commits) + 1]).encode()).hexdigest()

    def at(self, revision):
        shas = [self.sha(index) for index in range(len(self.commits))]
        sha = shas[-1] if revision in (None, "main") else self.tags.get(revision, revision)
        return sha, self.commits[shas.index(sha)]


def reply(document, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(document).encode()


def _entries(files):
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."}
    listed = [{"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()} for k, v in files.items()]
    return [*({"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)), *listed]


def refusal(status, code):
    return reply({"error": code}, status, **{"X-Error-Code": code})


class Hub:
    """`meddle(step, act)` stands between a request and its answer: it may call `act`, or answer otherwise."""

    def __init__(self):
        self.repositories = {}
        self.objects = {}
        self.steps = []
        self.downloaded = []
        self.account = {"name": "robot", "orgs": [{"name": "acme"}], "auth": {"accessToken": {"role": "write"}}}
        self.meddle = lambda step, act: act()

    def __getitem__(self, kind_and_name):
        return self.repositories[kind_and_name[0], kind_and_name[1].lower()]

    def add(self, kind, name, files, private=False):
        self.repositories[kind, name.lower()] = Repository(private, [files])

    def answer(self, request):
        for step, pattern in _ROUTES.items():
            match = re.fullmatch(pattern, unquote(request.path))
            if match:
                self.steps.append(step)
                return self.meddle(step, lambda: self._act(step, request, match.groupdict()))  # noqa: B023
        return refusal(404, "EntryNotFound")

    def _act(self, step, request, parts):
        allowed = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not allowed and step not in ("info", "tree", "paths", "resolve", "put", "validate"):
            return reply({"error": "Invalid credentials in Authorization header"}, 401)
        if "name" in parts:
            request.name = parts.pop("name")
            found = self.repositories.get((parts.pop("kind") or "model", request.name.lower()))
            if found is None or (found.private and not allowed):
                return refusal(404 if allowed else 401, "RepoNotFound")
            parts["repository"] = found
        return getattr(self, f"_{step}")(request, **parts)

    def _whoami(self, _):
        return reply(self.account)

    def _create(self, request):
        asked = json.loads(request.body)
        key = asked["type"], f"{asked['organization']}/{asked['name']}".lower()
        known = key in self.repositories
        self.repositories.setdefault(key, Repository(asked["visibility"] == "private"))
        url = f"{self.url}/{'datasets/' * (key[0] == 'dataset')}{asked['organization']}/{asked['name']}"
        return reply({"url": url}, 409 if known else 200)

    def _validate(self, request):
        metadata = yaml.safe_load(json.loads(request.body)["content"].split("---\n")[1])
        valid = re.fullmatch(r"[\w.-]+/[\w.-]+", metadata.get("base_model", "a/b"))
        return reply({}) if valid else reply({"errors": [{"message": "base_model is no model"}]}, 400)

    def _preupload(self, request, repository, revision):
        def mode(path):
            return "lfs" if path.endswith(_LARGE) else "regular"

        paths = [file["path"] for file in json.loads(request.body)["files"]]
        return reply({"files": [{"path": path, "uploadMode": mode(path), "shouldIgnore": False} for path in paths]})

    def _batch(self, request, repository):
        objects = json.loads(request.body)["objects"]
        for one in objects:
            if one["oid"] not in self.objects:
                one["actions"] = {"upload": {"href": f"{self.url}/storage/{one['oid']}"}}
        return reply({"transfer": "basic", "objects": objects})

    def _xet_token(self, request, repository, revision):
        """The double has no Xet storage behind the token, so uploads that pass this check must go by LFS."""
        headers = {"X-Xet-Cas-Url": self.url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": 2**31}
        return reply({"casUrl": self.url, "accessToken": "xet", "exp": 2**31}, **headers)

    def _put(self, request, oid):
        assert hashlib.sha256(request.body).hexdigest() == oid
        self.objects[oid] = request.body
        return reply({})

    def _commit(self, request, repository, revision):
        header, *operations = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", repository.sha()) != repository.sha():
            return reply({"error": "The branch has moved"}, 412)
        files = dict(repository.files)
        for key, value in ((one["key"], one["value"]) for one in operations):
            if key == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    self.objects[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        repository.commits.append(files)
        url = f"{self.url}/{request.name}/commit/{repository.sha()}"
        return reply({"commitUrl": url, "commitOid": repository.sha()})

    def _tag(self, request, repository, revision):
        tag = json.loads(request.body)["tag"]
        if tag in repository.tags:
            return reply({"error": "The tag exists"}, 409)
        repository.tags[tag] = repository.at(revision)[0]
        return reply({})

    def _info(self, request, repository, revision):
        sha, files = repository.at(revision)
        siblings = [{"rfilename": name} for name in files]
        if "blobs=true" in request.query.lower():
            for sibling, data in zip(siblings, files.values(), strict=True):
                sibling["size"] = len(data)
                if sibling["rfilename"].endswith(_LARGE):
                    sibling["lfs"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        return reply({"id": request.name, "sha": sha, "private": repository.private, "siblings": siblings})

    def _tree(self, request, repository, revision, folder):
        prefix = f"{folder}/" if folder else ""
        below = [entry for entry in _entries(repository.at(revision)[1]) if entry["path"].startswith(prefix)]
        if "recursive=true" not in request.query.lower():
            below = [entry for entry in below if "/" not in entry["path"].removeprefix(prefix)]
        return reply(below) if below else refusal(404, "EntryNotFound")

    def _paths(self, request, repository, revision):
        paths = parse_qs(request.body.decode())["paths"]
        return reply([entry for entry in _entries(repository.at(revision)[1]) if entry["path"] in paths])

    def _resolve(self, request, repository, revision, file):
        sha, files = repository.at(revision)
        if file not in files:
            return refusal(404, "EntryNotFound")
        if request.method == "GET":
            self.downloaded.append(file)
        return 200, {"X-Repo-Commit": sha, "ETag": hashlib.sha256(files[file]).hexdigest()}, files[file]


@contextmanager
def serving(cache):
    """Points this process's client, and that of its children, at a new double."""
    hub = Hub()
    with website(hub.answer) as hub.url, pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUB_CACHE": cache,
            "HUB_DISABLE_XET": 1,
            "HUB_DISABLE_TELEMETRY": 1,
        }.items():
            patch.setenv(f"HF_{name}", str(value))
        yield hub
