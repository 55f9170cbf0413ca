"""A stand-in for the Hub on loopback: just enough for the real client to create a repository and commit to it."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_standInTokenForTests"


class StandInHub(ThreadingHTTPServer):
    """`repos` maps each repository to its files. Requests whose path holds `refused` fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.refused = {}, None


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
        if "/".join(self.path.split("/")[3:5]) in self.server.repos:
            return self.reply(200, {"id": "repo", "sha": "0" * 40})
        return self.reply(404, {"error": "Repository not found"})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid token"})
        if hub.refused and hub.refused in self.path:
            return self.reply(403, {"error": "Storage quota exceeded"})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'user'}/{request['name']}"
            hub.repos.setdefault(repo, {})
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.reply(200, {"files": files})
        if "/commit/" in self.path:
            repo = "/".join(self.path.split("/")[3:5])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            return self.reply(200, {"commitUrl": f"{hub.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40})
        return self.reply(200, {})
