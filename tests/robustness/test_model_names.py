"""Whatever a model calls its parts stays text, wherever nnkiln writes it."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from typer.testing import CliRunner

import nnkiln
from nnkiln import onnx_backend
from nnkiln.cli import terminal
from nnkiln.cli.app import app
from nnkiln.runtime.feeds import write_arrays
from tflite_files import File

EVERYTHING = "\"'\\ */ /* ??/ %s%n ../ [bold][/x] $^$ \x1b[2J\x9b\u202e\r\nforged\\"
NAMES = [
    *(EVERYTHING, "../../up", "nul\0one", "nul\0two", "w" * 70_000, "权重"),
    *("int", "task", "a b", "a_b", "a-b"),  # keywords, and names that a cleaning would merge
    *("3", "2*int", "int + task", "count_1"),  # as extents, these read like others
]
STEM = "-1 \"'*?%s$(x)[bold]\x1b[2J\né"
PRINT_NAMES = """
#include <stdio.h>
#include "model.h"
int main(void) {
  const nnkiln_model *model = nnkiln_get_model();
  const nnkiln_tensor *x, *y;
  for (int i = 0; i < model->input_count; i++) {
    model->describe_input(i, &x);
    model->describe_output(i, &y);
    printf("%s%c%s%c%s%c", x->name, 0, x->extent_names[0], 0, y->name, 0);
  }
  return 0;
}
"""


def floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(nodes, inputs, outputs):
    graph = helper.make_graph(nodes, EVERYTHING, inputs, [floats(name) for name in outputs])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def assert_inert(text):
    assert text.replace("\n", "").isprintable() and "\nforged" not in text


def assert_shown(text):
    assert_inert(text)
    assert r"*/ /* ??/ %s%n ../ [bold][/x] $^$ \x1b[2J\x9b\u202e\r" in text


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Each name is that of an input, its extent and its node. The model and a dump lie beside."""
    folder = tmp_path_factory.mktemp("names") / "a" / "b"
    folder.mkdir(parents=True)
    nodes = [helper.make_node("Neg", [name], [f"{name}'"], name) for name in NAMES]
    nodes += [
        helper.make_node("Concat", ["int", "int"], ["doubled"], axis=0),
        helper.make_node("NonZero", ["3"], ["found"]),
        helper.make_node("Gather", ["int", "found"], ["picked"], EVERYTHING),
    ]
    outputs = [*(f"{name}'" for name in NAMES), "doubled", "picked"]
    onnx.save(model_of(nodes, [floats(x, x) for x in NAMES], outputs), folder / "model.onnx")
    path = folder / f"{STEM}.so"
    assert_inert(
        command("compile", folder / "model.onnx", "-o", path, "--dump", folder / "dump").output
    )
    return path


def test_names_come_back_unchanged_and_extents_stay_apart(library):
    feed = {name: np.arange(1, 31 - i, dtype="f") for i, name in enumerate(NAMES)}
    with nnkiln.load(library) as net:
        assert [(x.name, x.shape) for x in net.inputs] == [(name, (name,)) for name in NAMES]
        *negated, doubled, picked = net.run(feed)
        with pytest.raises(nnkiln.Error) as caught:
            net.run(feed | {"int": feed["int"][:1]})
    assert EVERYTHING in str(caught.value)
    assert [y.tolist() for y in negated] == [(-x).tolist() for x in feed.values()]
    assert doubled.tolist() == 2 * feed["int"].tolist()
    assert picked.tolist() == [feed["3"].tolist()]
    for path in library, library.with_name("model.onnx"):
        facts = json.loads(command("inspect", path, "--json").stdout)
        assert [(x["name"], *x["shape"]) for x in facts["inputs"]] == [(x, x) for x in NAMES]


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-std=c++11", "-xc++")])
def test_the_header_compiles_and_c_gets_the_names(library, compiler, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    shutil.copy(library, tmp_path / "libmodel.so")
    shutil.copy(library.with_suffix(".h"), tmp_path / "model.h")
    (tmp_path / "main.c").write_text(PRINT_NAMES)
    flags = "-Wall -Wextra -pedantic -Werror main.c -L. -lmodel -Wl,-rpath,$ORIGIN -o main"
    subprocess.run([*compiler, *flags.split()], cwd=tmp_path, check=True, timeout=120)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, timeout=120).stdout
    spelled = [name.replace("\0", "\\0") for name in NAMES]
    assert printed.decode().split("\0")[:-1] == [x for n in spelled for x in (n, n, f"{n}'")]
    assert_inert((tmp_path / "model.h").read_text())


def test_dumps_and_traces_hold_names_as_text(library, tmp_path):
    written = {path.parent for path in library.parents[2].rglob("*") if path.is_file()}
    assert written == {library.parent, library.with_name("dump")}
    for path in library.with_name("dump").iterdir():
        assert path.name.replace("-", "").replace(".", "_").replace("_", "").isalnum()
        assert_inert(path.read_bytes().decode().replace("\t", " "))
    assert_shown((library.with_name("dump") / "1-imported.txt").read_text())
    trace = tmp_path / "trace.json"
    assert_shown(command("profile", library, "--seconds", 0.001, "--trace", trace).stdout)
    events = json.loads(trace.read_text())["traceEvents"]
    sources = {source for event in events for source in event["args"]["sources"]}
    assert sources >= {f'node "{name}" (Neg)' for name in NAMES}


def test_the_terminal_gets_escapes(library, tmp_path):
    assert_shown(command("run", library).stdout)
    assert_shown(command("inspect", library).stdout)
    assert_shown(command("run", library, "--shape", "int=0", status=1).stderr)
    foreign = model_of(
        [helper.make_node(EVERYTHING, ["x"], ["y"], EVERYTHING, domain=EVERYTHING)],
        [floats("x", EVERYTHING)],
        ["y"],
    )
    foreign.opset_import.append(helper.make_opsetid(EVERYTHING, 1))
    onnx.save(foreign, tmp_path / "foreign.onnx")
    result = command("inspect", tmp_path / "foreign.onnx", status=1)
    assert_shown(result.stdout)
    assert_shown(result.stderr)


def test_an_error_keeps_its_own_lines_and_no_others(capsys):
    terminal.complain('no support\n  Foo: node "a\nb"\ntry: this')
    assert capsys.readouterr().err == 'error: no support\n  Foo: node "a\\nb"\n  try: this\n'


def test_a_terminal_without_a_names_letters_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    terminal.table(["Name"], [["权重"]])
    assert rb"\u6743\u91cd" in stream.buffer.getvalue()


def test_saved_outputs_keep_their_names_or_are_refused(library, tmp_path):
    saved = tmp_path / "out.npz"
    saved.write_bytes(b"earlier")
    assert "is too long" in command("run", library, "-o", saved, status=1).stderr
    assert saved.read_bytes() == b"earlier"

    b, names = nnkiln.Builder(), [EVERYTHING, "../up", "lone\udc80"]
    x = b.input("x\udc80", "float32", ("n\udc80",))
    for name in names:
        b.output(b.neg(x), name=name)
    path = nnkiln.compile(b, tmp_path / "m\udc80.so", dump=tmp_path / "dump")
    result = command("run", path, "-o", saved, "--json")
    assert [y["name"] for y in json.loads(result.stdout)["outputs"]] == names
    assert r"lone\udc80" in command("run", path).stdout
    with np.load(saved) as arrays:
        assert arrays.files == [*names[:2], r"lone\udc80"]
    write_arrays(saved, {"nul\0one": np.ones(1), "nul\0two": np.zeros(1)})
    with np.load(saved) as arrays:
        assert {name: x.item() for name, x in arrays.items()} == {r"nul\0one": 1, r"nul\0two": 0}
    with pytest.raises(nnkiln.Error, match="is taken"):
        write_arrays(saved, {"\0": np.ones(1), "\\0": np.zeros(1)})


def test_bytes_that_are_not_utf8_get_names_of_their_own(tmp_path):
    node = helper.make_node("Sub", ["@", r"\xff"], ["y"])
    model = model_of([node], [floats("@", 2), floats(r"\xff", 2)], ["y"])
    content = model.SerializeToString().replace(b"\x01@", b"\x01\xff")
    model = onnx.ModelProto.FromString(content)
    with nnkiln.load(nnkiln.compile(model, tmp_path / "m.so")) as net:
        assert [x.name for x in net.inputs] == [r"\xff_", r"\xff"]
    feed = {r"\xff_": np.float32([5, 7]), r"\xff": np.float32([1, 2])}
    assert onnx_backend.run_model(model, feed)[0].tolist() == [4, 5]
    assert model.SerializeToString() == content


def test_a_tflite_models_names_are_kept(tmp_path):
    f = File()
    f.output(*(f.input((1,), name=name) for name in [*NAMES, b"\xff"]))
    facts = nnkiln.inspect(f.save(tmp_path / "m.tflite"))
    assert [x.name for x in facts.inputs] == [*NAMES, r"\xff"]


def test_no_name_reaches_a_gpus_source(tmp_path):
    extents = [EVERYTHING, "float", "threadIdx"]
    nodes = [helper.make_node("MatMul", ["kernel", "int"], ["__global"], EVERYTHING)]
    model = model_of(
        nodes, [floats("kernel", *extents[:2]), floats("int", *extents[1:])], ["__global"]
    )
    nnkiln.compile(model, tmp_path / "m.so", target="opencl", dump=tmp_path)
    sources = [file.read_text() for file in tmp_path.glob("*.cl")]
    assert sources and not any("forged" in text for text in sources)
