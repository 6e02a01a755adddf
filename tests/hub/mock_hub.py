"""A stand-in for the Hugging Face hub, and for the store that it redirects large files to."""

import hashlib
import json
import re
import threading
import urllib.parse
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "owner/model"
LARGE = (".safetensors", ".gguf")

Request = namedtuple("Request", "server method name authorization range")


def etag_of(name, content):
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub:
    def __init__(self, tls=None):
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.token = None  # When set, the repository is gated.
        self.etag = None  # When set, replaces every file's.
        self.statuses = []  # The answers to the next requests.
        self.cuts = []  # How many bytes the store's next bodies break off after.
        self.corrupt = False
        self.honours_ranges = True
        self.store_is_open = threading.Event()
        self.store_is_open.set()
        self.hub_is_open = threading.Event()
        self.hub_is_open.set()
        self._servers = []
        self.url = self._listen("hub", tls)
        self.store_url = self._listen("store", None)

    def _listen(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        server.handle_error = lambda *_: None  # Clients leave in the middle on purpose.
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def push(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def downloads(self):
        """The requests that were answered with a file's bytes."""
        return [
            request
            for request in self.requests
            if request.method == "GET"
            and (request.server == "store") == request.name.endswith(LARGE)
            and request.server != "redirect"
        ]

    def close(self):
        self.store_is_open.set()
        self.hub_is_open.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server.hub
        path = urllib.parse.urlsplit(self.path).path
        if listing := re.fullmatch(r"/api/models/(.+)/revision/([^/]+)", path):
            return self.list_files(*map(urllib.parse.unquote, listing.groups()))
        parts = re.fullmatch(r"/(.+?)/(resolve|content)/([^/]+)/(.+)", path)
        if not parts:
            return self.reply(404)
        repository, route, revision, name = map(urllib.parse.unquote, parts.groups())
        server = "redirect" if route == "resolve" else self.server.role
        authorization = self.headers["Authorization"]
        hub.requests.append(
            Request(server, self.command, name, authorization, self.headers["Range"])
        )
        if server == "store":
            hub.store_is_open.wait()
            return self.send_file(hub.commits[revision][name], {"ETag": '"the-store-has-its-own"'})

        hub.hub_is_open.wait()
        commit = hub.refs.get(revision, revision)
        if hub.statuses:
            return self.reply(hub.statuses.pop(0))
        if repository != REPOSITORY:
            return self.reply(401)
        if hub.token and authorization != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.serve_entry(route, commit, name)

    def list_files(self, repository, revision):
        hub = self.server.hub
        commit = hub.refs.get(revision, revision)
        if repository != REPOSITORY:
            return self.reply(401)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in hub.commits[commit]]
        return self.reply(200, body=json.dumps({"sha": commit, "siblings": siblings}).encode())

    def serve_entry(self, route, commit, name):
        hub = self.server.hub
        content = hub.commits[commit][name]
        etag = f'"{hub.etag or etag_of(name, content)}"'
        if route == "content":
            return self.send_file(content, {"ETag": f"W/{etag}", "X-Repo-Commit": commit})
        location = f"/{REPOSITORY}/content/{commit}/{urllib.parse.quote(name)}"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "Location": location}
        if name.endswith(LARGE):
            headers |= {"X-Linked-Size": len(content), "Location": hub.store_url + location}
            return self.reply(302, headers)
        return self.reply(307, headers)

    def send_file(self, content, headers):
        hub = self.server.hub
        from_store = self.server.role == "store"
        if from_store and hub.corrupt:
            content = content[::-1]
        begin = 0
        if self.headers["Range"] and hub.honours_ranges:
            begin = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {begin}-{len(content) - 1}/{len(content)}"
        cut = hub.cuts.pop(0) if from_store and hub.cuts else None
        self.reply(206 if begin else 200, headers, content[begin:], cut)

    def reply(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
        self.close_connection = cut is not None
