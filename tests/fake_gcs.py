"""A loopback fake of the subset of Cloud Storage's JSON API that gcsfs and TensorStore use."""

import gzip
import http.server
import itertools
import json
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
_PATH = re.compile(rf"(/\w+)?/storage/v1/b/{BUCKET}(/o)?/?([^/]*)(?:/moveTo/o/(.+))?")
_TIMESTAMP = "2020-01-01T00:00:00.000Z"


class Request(NamedTuple):
    """`action` is list, stat, read, write, move or delete."""

    action: str
    name: str
    time: float


class FakeGcs(http.server.ThreadingHTTPServer):
    """One bucket. `intercept(action, name)` may block, or return an HTTP status to respond with."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.lock, self.counter = threading.RLock(), itertools.count(1)
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.objects, self.generations, self.uploads, self.requests = {}, {}, {}, []
        self.intercept = lambda action, name: None
        self.gzip_encoded_names, self.listed_names = set(), []

    def make_environment(self, empty_directory):
        """Returns variables that point every client here and disable credential discovery."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "true",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_directory / "none.json"),
            "CLOUDSDK_CONFIG": str(empty_directory),
            "NO_GCE_CHECK": "true",
            **{f"GCE_METADATA_{name}": self.address for name in ("HOST", "ROOT", "IP")},
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""

    def put_object(self, name, content):
        with self.lock:
            self.objects[name], self.generations[name] = bytes(content), next(self.counter)

    def remove_object(self, name):
        with self.lock:
            del self.objects[name], self.generations[name]

    def list_names(self, prefix=""):
        with self.lock:
            return sorted(name for name in self.objects if name.startswith(prefix))

    def upload(self, directory, prefix):
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            self.put_object(f"{prefix}/{path.relative_to(directory)}", path.read_bytes())
        return f"gs://{BUCKET}/{prefix}"

    def download(self, prefix, directory):
        with self.lock:
            for name in self.list_names(f"{prefix}/"):
                path = directory / name.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.objects[name])
        return directory

    def get_metadata(self, name):
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(self.objects[name])),
            "generation": str(self.generations[name]),
            "metageneration": "1",
            "timeCreated": _TIMESTAMP,
            "updated": _TIMESTAMP,
            **({"contentEncoding": "gzip"} if name in self.gzip_encoded_names else {}),
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _serve(self):
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        self.query, self.body = dict(parse_qsl(url.query)), self.rfile.read(length)
        if len(self.body) < length:  # A truncated upload creates no object.
            return
        status, content, *optional_headers = self._route(url.path)
        headers = optional_headers[0] if optional_headers else {}
        if status >= 400:
            content = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _route(self, path):
        server, query = self.server, self.query
        if not (match := _PATH.fullmatch(path)):
            return 404, b""
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        name, self.target = unquote(match[3]) or query.get("name"), unquote(match[4] or "")
        if "upload_id" in query:
            upload = server.uploads[query["upload_id"]]
            upload += self.body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(upload) - 1}"}
            self.body = upload
        elif query.get("uploadType") == "resumable":
            upload_id = str(next(server.counter))
            server.uploads[upload_id] = bytearray()
            return (
                200,
                b"",
                {"Location": f"http://{server.address}{self.path}&upload_id={upload_id}"},
            )

        if self.command == "DELETE":
            action = "delete"
        elif self.command != "GET":
            action = "move" if self.target else "write"
        elif name:
            action = "read" if query.get("alt") == "media" else "stat"
        else:
            action = "list"
        name = name or query.get("prefix", "")
        if status := server.intercept(action, name):
            return status, b""
        with server.lock:
            server.requests.append(Request(action, name, time.monotonic()))
            generation = str(server.generations.get(name, 0))
            if action not in ("list", "write") and name not in server.objects:
                return 404, b""
            if query.get("ifGenerationMatch", generation) != generation:
                return 412, b""
            if query.get("ifGenerationNotMatch") == generation:
                return (304 if self.command == "GET" else 412), b""
            return getattr(self, f"_{action}")(name)

    def _list(self, prefix):
        query, entries = self.query, {}
        for name in self.server.list_names(prefix):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            is_directory = bool(slash and query.get("delimiter"))
            if query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                entries[prefix + head + slash if is_directory else name] = is_directory
        start = int(query.get("pageToken", 0))
        end = start + min(1000, int(query.get("maxResults", 1000)))
        page = list(entries)[start:end]
        self.server.listed_names += page
        return 200, {
            "kind": "storage#objects",
            "prefixes": [name for name in page if entries[name]],
            "items": [self.server.get_metadata(name) for name in page if not entries[name]],
            **({"nextPageToken": str(end)} if end < len(entries) else {}),
        }

    def _stat(self, name):
        return 200, self.server.get_metadata(name)

    def _read(self, name):
        content = self.server.objects[name]
        headers = {"x-goog-generation": self.server.generations[name], "x-goog-metageneration": 1}
        if name in self.server.gzip_encoded_names:
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return 200, gzip.decompress(content), headers  # Transcoding ignores any range.
            headers["Content-Encoding"] = "gzip"
        if not (byte_range := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start = int(byte_range[1]) if byte_range[1] else max(0, len(content) - int(byte_range[2]))
        if start >= len(content):
            return 416, b""
        part = content[start : int(byte_range[2]) + 1 if byte_range[1] and byte_range[2] else None]
        content_range = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, {**headers, "Content-Range": content_range}

    def _write(self, name):
        self.server.put_object(name, self.body)
        return self._stat(name)

    def _move(self, name):
        self.server.put_object(self.target, self.server.objects[name])
        self.server.remove_object(name)
        return self._stat(self.target)

    def _delete(self, name):
        self.server.remove_object(name)
        return 204, b""
