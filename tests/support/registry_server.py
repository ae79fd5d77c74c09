"""An image registry on loopback that has one image, from an OCI archive, under every name."""

import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(archive):
    with tarfile.open(archive) as files:
        blobs = {file.name.split("/")[-1]: files.extractfile(file).read() for file in files if file.isfile()}
    (manifest,) = json.loads(blobs["index.json"])["manifests"]

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            digest = self.path.split("/")[-1] if "sha256:" in self.path else manifest["digest"]
            self.content = blobs[digest.removeprefix("sha256:")]
            self.send_response(200)
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(self.content)))
            self.send_header("Docker-Content-Digest", digest)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"localhost:{server.server_port}"
        server.shutdown()
