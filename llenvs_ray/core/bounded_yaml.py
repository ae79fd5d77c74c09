"""A YAML loader for files that nobody has vetted.

Aliases and merge keys let a few hundred bytes stand for gigabytes, or for a value that holds itself. This loader
measures each node as if its aliases were written out, and refuses the document before any value is built.
"""

from typing import Any

import yaml

MAX_DEPTH = 50
_MAX_ADDED = 4 * 2**20
"""What all aliases together may stand for. A value counts as its characters, and `_VALUE_SIZE` more."""
_VALUE_SIZE = 40


class BoundedLoader(yaml.SafeLoader):
    """Raises `yaml.MarkedYAMLError` for a document that is too deep, is recursive, or grows too much."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._size = self._added = self._depth = self._deepest = 0
        self._measured: dict[yaml.Node, tuple[int, int]] = {}
        """The size and the height of each finished node."""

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
            self._size, self._added, self._deepest = self._size + size, self._added + size, self._depth + height
        else:
            raise refusal(f"the alias *{event.anchor} stands inside its own anchor", event)
        self._check(event)
        self._depth, self._deepest = self._depth - 1, max(self._deepest, deepest_before)
        return node

    def _check(self, event: yaml.Event) -> None:
        if self._deepest > MAX_DEPTH:
            raise refusal(f"it is nested over {MAX_DEPTH} levels deep", event)
        if self._added > _MAX_ADDED:
            most = f"{_MAX_ADDED // 2**20} MiB of text, or about {round(_MAX_ADDED // _VALUE_SIZE, -5):,} values"
            raise refusal(f"its aliases stand for more than the limit of {most}", event)


def refusal(problem: str, place: yaml.Event | yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)  # type: ignore[arg-type]
