"""The manual's Python example runs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_python_example_earns_its_reward(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out.endswith("\n1.0\n")
