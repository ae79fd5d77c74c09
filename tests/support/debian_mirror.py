"""A Debian mirror on loopback, with small made-up packages and a signing key of its own."""

import base64
import hashlib
import io
import lzma
import platform
import tarfile
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from llenvs_ray.tools.catalog import ARCHITECTURES

INDEX = f"main/binary-{ARCHITECTURES[platform.machine()]}/Packages.xz"
LIBRARIES = "./usr/lib/any-linux-gnu"
LOADER = '#!/bin/sh\nshift 3\nexec "$@"\n'
"""Stands in for ld.so: it drops its three options, and runs the program."""


class Link(str):
    """The target of a symbolic link in a package."""


def program(text):
    return f'#!/bin/sh\necho {text} "$@"\n'


def deb(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:xz", preset=0) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type, member.linkname = tarfile.SYMTYPE, content
            else:
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()))
    members = {"debian-binary": b"2.0\n", "control.tar.xz": b"odd", "data.tar.xz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:<48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members.items()
    )


@cache
def _key():
    return rsa.generate_private_key(65537, 2048)


def _integer(number):
    return number.bit_length().to_bytes(2) + number.to_bytes((number.bit_length() + 7) // 8)


def _packet(tag, body):
    return bytes([0xC0 | tag, 255]) + len(body).to_bytes(4) + body


def keyring():
    numbers = _key().public_key().public_numbers()
    return _packet(6, b"\4\0\0\0\0\1" + _integer(numbers.n) + _integer(numbers.e))


def signed(text):
    header = b"\4\1\1\x08\0\0"
    message = text.replace("\n", "\r\n").encode() + header + b"\4\xff" + len(header).to_bytes(4)
    value = int.from_bytes(_key().sign(message, padding.PKCS1v15(), hashes.SHA256()))
    armor = base64.encodebytes(_packet(2, header + bytes(4) + _integer(value))).decode()
    signature = f"-----BEGIN PGP SIGNATURE-----\n\n{armor}-----END PGP SIGNATURE-----\n"
    return f"-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{text}\n{signature}".encode()


class DebianMirror:
    def __init__(self):
        self.files, self.requests, self._entries, self.url = {}, [], {}, None
        self.on_request = lambda path: None
        """Called before each reply. It can return an HTTP status to send in place of the file."""
        self.add("libc6", {f"{LIBRARIES}/ld-linux-any.so.2": LOADER}, Depends="libnet9")
        library = {f"{LIBRARIES}/libnet.so.9.0": "net", f"{LIBRARIES}/libnet.so.9": Link("libnet.so.9.0")}
        self.add("libnet9", library | {"./usr/share/doc/README": "no"}, Depends="libc6:any", Provides="a, libnet (= 9)")
        self.add("unrelated", {f"{LIBRARIES}/libunrelated.so.1": "no"})
        self.add_criu()
        self.add("runsc", {"./usr/bin/runsc": program("runsc")}, Version="0.0~20240729.0-4+b7")

    def add_criu(self, version="4.2.1-1", files=None):
        files = {"./usr/sbin/criu": program(f"criu {version}")} | (files or {})
        self.add("criu", files, Version=version, Depends="absent (>= 1) | libnet,\n libc6 (>= 2.38)")

    def add(self, name, files, **fields):
        """Adds or replaces a package, which is either a dict of files or the bytes of a .deb file."""
        content = self.files[f"pool/{name}.deb"] = deb(files) if isinstance(files, dict) else files
        checks = {"Filename": f"pool/{name}.deb", "Size": len(content), "SHA256": hashlib.sha256(content).hexdigest()}
        self._entries[name] = {"Package": name, "Version": "1-1"} | fields | checks
        self._write_indexes()

    def remove(self, name):
        del self._entries[name]
        self._write_indexes()

    def _write_indexes(self):
        entries = ("".join(f"{key}: {value}\n" for key, value in each.items()) for each in self._entries.values())
        index = lzma.compress("\n".join(entries).encode(), preset=0)
        for suite in ("forky", "trixie"):
            self.files[f"dists/{suite}/{INDEX}"] = index
            release = f"Codename: {suite}\nSHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} {INDEX}"
            self.files[f"dists/{suite}/InRelease"] = signed(release)

    @contextmanager
    def serving(self):
        mirror = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                mirror.requests.append(self.path)
                path = urlsplit(self.path).path.removeprefix("/debian/")  # A proxy is sent the whole URL.
                status = mirror.on_request(path) or (200 if path in mirror.files else 404)
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(mirror.files.get(path, b""))

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}/debian"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
