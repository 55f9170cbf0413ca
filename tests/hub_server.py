"""A stand-in for the Hub on loopback: just enough for the real client to create a repository and commit to it."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_standInTokenForTests"
_ID = re.compile(r"([\w-][\w.-]*/)?[\w.-]+", re.ASCII)


def card_errors(text):
    """The rules of the Hub's model card specification that concern us: ids are ids, and required fields are there."""
    header = re.match(r"---\n(.*?)\n---\n", text, re.DOTALL)
    data = (header and yaml.safe_load(header[1])) or {}
    ids = [
        value
        for key in ("base_model", "datasets")
        if key in data
        for value in (data[key] if isinstance(data[key], list) else [data[key]])
    ]
    errors = []
    for model in data.get("model-index", []):
        for result in model["results"]:
            ids.append(result["dataset"].get("type"))
            needed = [model.get("name"), result["task"].get("type"), result["dataset"].get("name")]
            needed += [metric.get(key) for metric in result["metrics"] for key in ("type", "value")]
            errors += ["model-index lacks a required field"] * (None in needed)
    return errors + [f"{value!r} is not a valid id" for value in ids if not _ID.fullmatch(value or "")]


class StandInHub(ThreadingHTTPServer):
    """`repos` maps each repository to its files. Requests whose path holds `refused` fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.private, self.refused = {}, set(), None
        self.outages = 0  # so many commits get a server's error


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_GET(self):
        if (repo := "/".join(self.path.partition("?")[0].split("/")[3:5])) in self.server.repos:
            if "/tree/" in self.path:
                files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.repos[repo]]
                return self.reply(200, files)
            return self.reply(200, {"id": repo, "sha": "0" * 40, "private": repo in self.server.private})
        return self.reply(404, {"error": "Repository not found"})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            errors = card_errors(json.loads(body)["content"])
            return self.reply(400 if errors else 200, {"errors": [{"message": error} for error in errors]})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid token"})
        if hub.refused and hub.refused in self.path:
            return self.reply(403, {"error": "Storage quota exceeded"})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'user'}/{request['name']}"
            if repo in hub.repos:  # and its visibility stays
                return self.reply(409, {"error": "You already created this model repo", "url": f"{hub.url}/{repo}"})
            hub.repos[repo] = {}
            hub.private |= {repo} if request.get("visibility") == "private" or request.get("private") else set()
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.reply(200, {"files": files})
        if "/commit/" in self.path:
            repo = "/".join(self.path.split("/")[3:5])
            if hub.outages:
                hub.outages -= 1
                return self.reply(502, {"error": "Bad gateway"})
            lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files = {line["path"]: base64.b64decode(line["content"]) for line in lines}
            if errors := card_errors(files.get("README.md", b"").decode()):
                return self.reply(400, {"error": "; ".join(errors)})
            hub.repos[repo] |= files
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.repos[repo][line["value"]["path"]]
            return self.reply(200, {"commitUrl": f"{hub.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40})
        return self.reply(200, {})
