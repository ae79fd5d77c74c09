"""Reads a Debian package index, and finds what a package depends on."""

import re
from dataclasses import dataclass

from llenvs_ray.core.errors import MachineError


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    path: str
    """The path of the .deb file on the mirror."""
    size: int
    sha256: str
    depends: tuple[tuple[str, ...], ...]
    """For each dependency, the names of the packages that can satisfy it."""

    @property
    def upstream_version(self) -> tuple[int, ...]:
        """The numbers of the program's own version, such as (4, 2, 1) for `1:4.2.1-3`."""
        return tuple(map(int, re.findall(r"\d+", self.version.split(":")[-1].rsplit("-", 1)[0])))


class PackageIndex:
    """The packages of one suite. Entries are parsed on demand, because a tool needs some 30 of the 70,000."""

    def __init__(self, suite: str, text: str) -> None:
        self._suite, self._text = suite, f"\n{text}\n\n"

    def with_dependencies(self, name: str) -> list[Package]:
        """Return the package, and then all that it depends on.

        Constraints on versions are not checked, because Debian keeps each suite consistent.
        """
        found: dict[str, Package] = {}
        wanted: list[tuple[str, ...]] = [(name,)]
        while wanted:
            if found.keys() & (alternatives := wanted.pop()):
                continue
            if not (package := next(filter(None, map(self._find, alternatives)), None)):
                raise MachineError(
                    f"The mirror's suite {self._suite} has no package {' or '.join(alternatives)}. "
                    "Try again later, or choose another `--mirror`."
                )
            found[package.name] = package
            wanted += package.depends
        return list(found.values())

    def _find(self, name: str) -> Package | None:
        """Return the package of that name, or else one that provides a virtual package of that name."""
        if (position := self._text.rfind(f"\nPackage: {name}\n")) < 0:
            if not (provider := re.search(rf"\nProvides:(?:.*,)? {re.escape(name)}[ ,\n]", self._text)):
                return None
            position = self._text.rfind("\nPackage: ", 0, provider.start())
        entry = fields(self._text[position : self._text.index("\n\n", position + 1)])
        relations = f"{entry.get('Pre-Depends', '')},{entry.get('Depends', '')}".split(",")
        depends = tuple(filter(None, (tuple(re.findall(r"(?:^|\|)\s*([\w.+-]+)", each)) for each in relations)))
        try:
            return Package(
                entry["Package"], entry["Version"], entry["Filename"], int(entry["Size"]), entry["SHA256"], depends
            )
        except (KeyError, ValueError) as error:
            raise MachineError(f"The mirror's entry for {name} is incomplete ({error}).") from None


def fields(paragraph: str) -> dict[str, str]:
    """Parse one paragraph of a Debian control file, in which an indented line continues a field."""
    return {name: value.strip() for name, value in re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", paragraph)}
