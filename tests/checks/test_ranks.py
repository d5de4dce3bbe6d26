"""The program that is handed to a site's interpreter."""

import ast
import subprocess
import sys

import pytest

from checks.all_reduce.probe import MODULES as ALL_REDUCE
from checks.compute.probe import MODULES as COMPUTE
from checks.ranks import folder


@pytest.mark.parametrize("modules", [ALL_REDUCE, COMPUTE])
def test_a_ranks_program_needs_only_its_folder_python_3_8_and_pytorch(tmp_path, modules):
    folder.install(str(tmp_path), modules)
    trees = [ast.parse(file.read_text(), feature_version=(3, 8)) for file in tmp_path.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    foreign = {name for name in imported if name.partition(".")[0] not in (*sys.stdlib_module_names, "torch")}
    assert {name.partition(".")[0] for name in foreign} == {"checks"}
    subprocess.run([sys.executable, "-ESc", f"import {modules[0]}"], cwd=tmp_path, check=True)
