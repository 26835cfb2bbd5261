"""What `nnkiln ndk` writes: the headers, and the names that the libraries export."""

import json
import os
from ctypes import byref, c_char_p
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnrt import harness

from .calls import c_type, prototypes
from .programs import cc, link, run

PARTS = {"core": 50, "runtime": 25}
LAYOUTS = """
#include <assert.h>
#include <neural_network_runtime/neural_network_runtime.h>
#define WORD sizeof(void *)
static_assert(sizeof(OH_NN_FuseType) == 1 && sizeof(OH_NN_DataType) == 4, "");
static_assert(offsetof(OH_NN_UInt32Array, size) == WORD, "");
static_assert(offsetof(OH_NN_QuantParam, numBits) == WORD, "");
static_assert(offsetof(OH_NN_QuantParam, scale) == 2 * WORD, "");
static_assert(offsetof(OH_NN_Tensor, dimensionCount) == 4, "");
static_assert(offsetof(OH_NN_Tensor, type) == 8 + 2 * WORD, "");
static_assert(offsetof(OH_NN_Memory, length) == WORD, "");
static_assert(OH_NN_FUSED_RELU6 == 2 && OH_NN_FORMAT_ND == 3 && OH_NN_ACCELERATOR == 3, "");
static_assert(OH_NN_PERFORMANCE_EXTREME == 4 && OH_NN_PRIORITY_HIGH == 3, "");
static_assert(OH_NN_UNAVALIDABLE_DEVICE == 7 && OH_NN_FLOAT64 == 12, "");
int main(void) { return OH_NNModel_Finish(NULL); }
"""


def header(ndk, part):
    return ndk.include / "neural_network_runtime" / f"neural_network_{part}.h"


@pytest.mark.parametrize("part", PARTS)
def test_a_library_exports_what_its_header_declares(ndk, part):
    listed = run("nm", "-D", "--defined-only", ndk.lib / f"libneural_network_{part}.so").stdout
    exported = {line.split()[-1] for line in listed.splitlines()} - {"nnkiln_nnrt_run"}
    assert exported == set(prototypes(header(ndk, part)))
    assert len(exported) == PARTS[part]


@pytest.mark.parametrize(
    "compiler", [("cc", "-std=c11"), ("c++", "-std=c++11", "-xc++")], ids=["c", "c++"]
)
def test_the_headers_have_nnrts_numbers_and_layouts(ndk, compiler, tmp_path):
    numbers = {}
    for entry in harness.OPERATORS.values():
        numbers[f"OH_NN_OPS_{entry['name']}"] = entry["id"]
        numbers |= {p["tensor_type"]: p["tensor_type_id"] for p in entry["params"]}
    assert len(numbers) > 108 + 150
    checks = [f'static_assert({name} == {number}, "");\n' for name, number in numbers.items()]
    (tmp_path / "main.c").write_text(LAYOUTS + "".join(checks))
    program = link(tmp_path / "main.c", ndk, tmp_path / "main", "-pedantic", compiler=compiler)
    done = run(program)
    assert done.returncode == nnkiln.nnrt.ReturnCode.INVALID_PARAMETER
    assert done.stderr == "nnkiln: OH_NNModel_Finish: model must not be null\n"


@pytest.mark.parametrize("part", [*PARTS, "runtime_type"])
def test_each_header_stands_alone_in_c99(ndk, part):
    cc("-std=c99", "-pedantic-errors", "-Wstrict-prototypes", "-fsyntax-only", header(ndk, part))


def test_every_call_withstands_null_arguments(ndk, library):
    found = {}
    for part in PARTS:
        for name, (result, parameters) in prototypes(header(ndk, part)).items():
            if parameters:
                function = getattr(library, name.removeprefix("OH_NN"))
                answer = function(*(c_type(parameter)() for parameter in parameters))
                found[name] = answer == (2 if result == "OH_NN_ReturnCode" else None)
    assert len(found) == 71 and all(found.values())


def test_the_device_can_take_the_name_that_a_program_looks_for(library, monkeypatch):
    name, other = c_char_p(), c_char_p()
    assert library.Device_GetName(0, byref(name)) == 0
    assert name.value.decode() == nnkiln.nnrt.devices()[0].name
    monkeypatch.setenv("NNKILN_DEVICE_NAME", "npu")
    assert (library.Device_GetName(1, byref(other)), other.value) == (0, b"npu")


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--target", "cuda"], "is an accelerator"), (["--target", "arm"], "there is no target")],
)
def test_the_command_refuses_what_is_no_cpu(options, message, tmp_path):
    result = CliRunner().invoke(app, ["ndk", str(tmp_path / "ndk"), *options, "--json"])
    assert result.exit_code == 1 and message in json.loads(result.stdout)["error"]["message"]
    assert not (tmp_path / "ndk").exists()


def test_a_folder_that_cannot_be_made():
    with pytest.raises(nnkiln.Error, match="cannot write in") as caught:
        nnkiln.ndk(Path(os.devnull, "ndk"))
    assert caught.value.code == nnkiln.nnrt.ReturnCode.INVALID_PATH
