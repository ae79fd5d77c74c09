"""The package declares exactly the dependencies that it imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from support.paths import ROOT


def test_the_declared_dependencies_are_those_that_are_imported():
    modules = set()
    for path in (ROOT / "llenvs_ray").rglob("*.py"):
        modules.update(re.findall(r'import_module[(,] ?"(\w+)"', text := path.read_text()))
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Import(names=names):
                    modules.update(alias.name.partition(".")[0] for alias in names)
                case ast.ImportFrom(module=name, level=0):
                    modules.add(name.partition(".")[0])
    providers = packages_distributions()
    imported = {providers[name][0] for name in modules - {"llenvs_ray", *sys.stdlib_module_names}}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name.lower().replace("_", "-") for name in imported} == {re.match(r"[\w-]+", each)[0] for each in declared}
