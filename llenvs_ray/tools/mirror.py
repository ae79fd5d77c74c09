"""Downloads from a Debian mirror, and returns only what Debian has signed.

A trusted key signs a suite's release file, which holds the checksum of the package index, which holds the checksum of
each package. So neither the mirror nor a proxy has to be trusted. The release file's expiry date is ignored, so that a
site's frozen copy of Debian works.
"""

import hashlib
import lzma
import os
import re
import ssl
import time
from functools import cache
from importlib.resources import files
from pathlib import Path

import httpx

from llenvs_ray.core.errors import JobError, MachineError
from llenvs_ray.tools import openpgp
from llenvs_ray.tools.index import Package, PackageIndex, fields

DEFAULT_MIRROR = "https://deb.debian.org/debian"
_DEBIAN_KEYS = "debian-archive-keys.asc"
"""The archive signing keys of Debian 12 and 13. A suite is signed by its own key and by that of the suite before it."""
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
_MAX_RELEASE_BYTES = 2**22
_ATTEMPTS, _SILENT_SECONDS, _DOWNLOAD_SECONDS = 3, 20, 900


class UnreachableError(MachineError):
    """The mirror does not answer, so no other download is worth trying."""


class _NotFoundError(MachineError):
    """The mirror answers, but lacks the file."""


class Mirror:
    def __init__(self, url: str, keyring: Path | None = None) -> None:
        """`keyring` holds the keys to trust in place of Debian's."""
        try:
            self._url = httpx.URL(url.rstrip("/") + "/")
        except httpx.InvalidURL as error:
            raise JobError(f"`--mirror` is not a URL: {error}.") from None
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise JobError(f"`--mirror` must be an http or https URL, such as {DEFAULT_MIRROR}.")
        self.name = str(self._url.copy_with(userinfo=b"")).rstrip("/")
        """The URL without any password, for messages."""
        try:
            self._keys = openpgp.public_keys((keyring or files(__package__) / _DEBIAN_KEYS).read_bytes())
        except (OSError, ValueError) as error:
            raise JobError(f"Cannot use the keyring {keyring}: {error}.") from None

    def index(self, suite: str, architecture: str) -> PackageIndex:
        release, folder = self._release(suite), f"main/binary-{architecture}"
        if not (entry := re.search(rf"(?m)(\w{{64}}) +(\d+) {folder}/Packages\.xz$", release.get("SHA256", ""))):
            raise MachineError(f"The suite {suite} of {self.name} has no packages for {architecture}.")
        sha256, size = entry[1], int(entry[2])
        try:  # An index that is named by its checksum stays in place while the mirror is being updated.
            packed = self._checked(f"dists/{suite}/{folder}/by-hash/SHA256/{sha256}", size, sha256)
        except _NotFoundError:
            packed = self._checked(f"dists/{suite}/{folder}/Packages.xz", size, sha256)
        return PackageIndex(suite, lzma.decompress(packed).decode(errors="replace"))

    def download(self, package: Package) -> bytes:
        return self._checked(package.path, package.size, package.sha256)

    def _release(self, suite: str) -> dict[str, str]:
        path = f"dists/{suite}/InRelease"
        try:
            release = fields(openpgp.verified_text(self._get(path, _MAX_RELEASE_BYTES), self._keys))
        except ValueError as error:
            advice = "If your mirror signs with a key of its own, name that with `--keyring`."
            raise MachineError(f"{self.name}/{path} is refused, because {error}. {advice}") from None
        if release.get("Codename") != suite:
            raise MachineError(f"{self.name}/{path} is refused, because it describes another suite.")
        return release

    def _checked(self, path: str, size: int, sha256: str) -> bytes:
        if hashlib.sha256(content := self._get(path, size)).hexdigest() != sha256:
            raise MachineError(f"{self.name}/{path} has the wrong checksum. Try again, or choose another `--mirror`.")
        return content

    def _get(self, path: str, max_bytes: int) -> bytes:
        """Download a file, and try again after a failure that may pass."""
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt / 2)
            try:
                return self._get_once(path, max_bytes)
            except httpx.HTTPStatusError as error:
                problem = f"HTTP status {error.response.status_code}"
                if error.response.is_client_error and error.response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    raise _NotFoundError(
                        f"Cannot download {self.name}/{path}: {problem}. Try again later, or choose another `--mirror`."
                    ) from None
            except httpx.HTTPError as error:
                problem = str(error).rstrip(".") or type(error).__name__
        raise UnreachableError(
            f"Cannot reach {self.name}: {problem}. Run `llenvs-ray setup` on a machine with a network, such as a login "
            "node, or choose another `--mirror`. HTTPS_PROXY names a proxy, and SSL_CERT_FILE its certificate."
        )

    def _get_once(self, path: str, max_bytes: int) -> bytes:
        """Stop reading once there are more than `max_bytes`. Such content then fails its checksum or signature."""
        content, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
        with self._client() as client, client.stream("GET", f"{self._url}{path}") as response:
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > max_bytes:
                    break
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout(f"{path} took more than {_DOWNLOAD_SECONDS} s")
        return bytes(content)

    def _client(self) -> httpx.Client:
        try:
            return httpx.Client(verify=_tls_context(), timeout=_SILENT_SECONDS, follow_redirects=True)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:  # A SOCKS proxy needs another package.
            raise UnreachableError(f"The variables for proxies or certificates cannot be used: {error}") from None


@cache
def _tls_context() -> ssl.SSLContext:
    """Trust the authorities that httpx does, the system's, and those that the user has set up for pip or curl."""
    context = httpx.create_ssl_context()
    context.load_default_certs()
    for bundle in set(filter(os.path.isfile, (os.environ.get(name, "") for name in _CA_VARIABLES))):
        context.load_verify_locations(bundle)
    return context
