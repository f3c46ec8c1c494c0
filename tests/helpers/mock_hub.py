"""A Hub on the loopback with one model, whose revisions are local folders."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPOSITORY = "lab/base"


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


def _answer(path, branches):
    """Return the commit that a request is about, and the body. That is None for what is not there."""
    match = re.fullmatch(rf"(/api/models)?/{REPOSITORY}(/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
    if match is None:
        return commit_of("main"), None
    kind, revision, name = match[3], match[4] or "main", match[5]
    branch = next(branch for branch in branches if revision in (branch, commit_of(branch)))
    files = {file.name: file.read_bytes() for file in Path(branches[branch]).iterdir()}
    if name:
        return commit_of(branch), files.get(name)
    if kind == "tree":
        listing = [dict(type="file", path=name, size=len(data), oid=_digest(data)) for name, data in files.items()]
    else:
        listing = dict(id=REPOSITORY, sha=commit_of(branch), siblings=[dict(rfilename=name) for name in files])
    return commit_of(branch), json.dumps(listing).encode()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(**branches):
    """Yields the environment in which a child process has this Hub, and an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            commit, body = _answer(unquote(urlsplit(self.path).path), branches)
            self.send_response(404 if body is None else 200)
            self.send_header(*("X-Error-Code", "EntryNotFound") if body is None else ("ETag", f'"{_digest(body)}"'))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        places = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=os.path.abspath("home"))
        places |= dict(HF_HUB_CACHE=os.path.abspath("cache"), NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
        try:
            yield os.environ | places | {"HF_HUB_OFFLINE": "0"}
        finally:
            server.shutdown()
