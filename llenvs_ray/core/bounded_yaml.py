"""A YAML loader for untrusted files.

With aliases and merge keys, a few hundred bytes can expand to gigabytes, or to a value that contains itself. This
loader measures each node as if its aliases were expanded, and rejects the document before it builds any value.
"""

from typing import Any

import yaml

MAX_DEPTH = 50
_MAX_ALIAS_BYTES = 4 * 2**20
"""The most that all aliases together may expand to. A value counts as its length plus `_VALUE_SIZE`."""
_VALUE_SIZE = 40


class BoundedLoader(yaml.SafeLoader):
    """Raises `yaml.MarkedYAMLError` for a document that is nested too deeply, is recursive, or expands too much."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._size = self._alias_bytes = self._depth = self._deepest = 0
        self._measured: dict[yaml.Node, tuple[int, int]] = {}
        """The expanded size and the nesting height of each node that has been parsed completely."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        size_before, deepest_before = self._size, self._deepest
        self._deepest = self._depth = self._depth + 1
        self._check(event)
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._size += _VALUE_SIZE + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._measured[node] = self._size - size_before, self._deepest - self._depth
        elif node in self._measured:
            size, height = self._measured[node]
            self._size, self._alias_bytes, self._deepest = (
                self._size + size,
                self._alias_bytes + size,
                self._depth + height,
            )
        else:
            raise yaml_error(f"the alias *{event.anchor} stands inside its own anchor", event)
        self._check(event)
        self._depth, self._deepest = self._depth - 1, max(self._deepest, deepest_before)
        return node

    def _check(self, event: yaml.Event) -> None:
        if self._deepest > MAX_DEPTH:
            raise yaml_error(f"it is nested over {MAX_DEPTH} levels deep", event)
        if self._alias_bytes > _MAX_ALIAS_BYTES:
            mebibytes, values = _MAX_ALIAS_BYTES // 2**20, round(_MAX_ALIAS_BYTES // _VALUE_SIZE, -5)
            limit = f"{mebibytes} MiB of text, or about {values:,} values"
            raise yaml_error(f"its aliases stand for more than the limit of {limit}", event)


def yaml_error(problem: str, place: yaml.Event | yaml.Node) -> yaml.MarkedYAMLError:
    """Build a YAML error that points at the line where `place` starts."""
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)  # type: ignore[arg-type]
