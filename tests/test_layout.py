"""Imports run one way, and running a library never needs the compiler."""

import ast
import subprocess
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import nnkiln

ROOT = Path(__file__).resolve().parent.parent
# Each may import those after it.
LAYERS = [
    *("ort", "pytorch", "cli", "tools", "tuning", "nnrt", "compiler", "schedules"),
    *("ir", "toolchain", "targets", "runtime"),
]
# Likewise inside the compiler. Constants are evaluated by a build, so passes stand above it.
STAGES = [
    *("relax", "driver", "frontends", "passes", "evaluate", "build"),
    *("link", "program", "codegen", "fusion", "ops", "instrument", "options", "typical_shapes"),
]
# Its import path is released, and it builds its runner.
EXEMPT = ("targets/emulation.py", "nnkiln.toolchain")


def imports(layer):
    """Yield each file of a layer with each absolute name that it imports, also in functions."""
    files = sorted((ROOT / layer).rglob("*.py"))
    assert files
    for path in files:
        file = path.relative_to(ROOT)
        package = ".".join(["nnkiln", *file.parent.parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((str(file), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((str(file), f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "__version__"}
    ours = [(file, name) for file, name in imports(layer) if name.startswith("nnkiln.")]
    ours = [(file, name) for file, name in ours if (file, name[: len(EXEMPT[1])]) != EXEMPT]
    assert [(file, name) for file, name in ours if name.split(".")[1] not in allowed] == []


def test_a_stage_of_the_compiler_imports_only_those_below_it():
    def position(part):
        return STAGES.index(part.removesuffix(".py"))

    inner = [pair for pair in imports("compiler") if pair[1].startswith("nnkiln.compiler.")]
    upward = [(f, n) for f, n in inner if position(f.split("/")[1]) > position(n.split(".")[2])]
    assert upward == []


def test_no_frontend_imports_another():
    prefix = "nnkiln.compiler.frontends."
    inner = [pair for pair in imports("compiler/frontends") if pair[1].startswith(prefix)]
    assert [(f, n) for f, n in inner if n.split(".")[3] not in ("common", f.split("/")[2])] == []


def test_the_runtime_imports_only_numpy():
    allowed = {"nnkiln", "numpy", *sys.stdlib_module_names}
    assert [pair for pair in imports("runtime") if pair[1].split(".")[0] not in allowed] == []


def test_every_layer_is_shipped_and_linked_for_editable_installs():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    shipped = set(settings["tool"]["hatch"]["build"]["only-include"])
    linked = {path.name for path in (ROOT / ".dev" / "nnkiln").iterdir() if path.is_symlink()}
    assert shipped == linked == {"__init__.py", "onnx_backend.py", "py.typed", *LAYERS}


def test_every_public_name_exists():
    assert [name for name in nnkiln.__all__ if not hasattr(nnkiln, name)] == []


def test_loading_and_running_import_only_numpy(tmp_path):
    b = nnkiln.Builder()
    b.output(b.pow(b.input("x", "float32", (2,)), 2.0), name="y")
    program = """
import sys, numpy
before = set(sys.modules)
import nnkiln
print(nnkiln.load(sys.argv[1]).run([numpy.float32([2, 3])])[0].tolist())
print(sorted({name.split(".")[0] for name in set(sys.modules) - before}
             - {"numpy", *sys.stdlib_module_names}))
"""
    command = [sys.executable, "-c", program, nnkiln.compile(b, tmp_path / "square.so")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["[4.0, 9.0]", "['nnkiln']"], done.stderr
