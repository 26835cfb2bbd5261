"""The library that mock_cuda.c can run."""

from nnkiln.compiler.codegen.device_code import DeviceCode, Image
from nnkiln.compiler.link.library import write_library
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.program.program import Action, Buffer, Failure, Program, Step, Storage
from nnkiln.ir.problems import Grid
from nnkiln.ir.symbolic import as_atom

from .cuda_scenarios import SCALE


def write(path, rows, cc=None):
    """Write the library of the scenarios. The mock's kernels take a dynamic count of rows last."""
    symbols = () if isinstance(rows, int) else (as_atom(rows),)
    x, bias = (Buffer(Storage.INPUT, "float32", (rows, 4), name) for name in ("x", "bias"))
    y, scaled = (Buffer(s, "float32", (rows, 4), "y") for s in (Storage.OUTPUT, Storage.ARENA))
    flag, least = (Buffer(Storage.ARENA, dtype, ()) for dtype in ("bool", "float32"))
    scale = Buffer(Storage.WEIGHT, "float32", (4,), data=SCALE)

    def launch(kernel, *buffers, writes=(2,), **options):
        grid = Grid(4, (), (), symbols)
        return Step(
            kernel, buffers, rows, 0, action=Action.LAUNCH, grid=grid, writes=writes, **options
        )

    failure = Failure(flag, ("a bias is ",), least)
    steps = (
        launch("find_negative", bias, flag, least, writes=(1, 2), failure=failure),
        launch("scale", x, scale, scaled),
        launch("add", scaled, bias, y),
    )
    forms = [(80, False, "sm_80"), (90, False, "sm_90"), (80, True, "ptx")]
    images = [
        Image(unit, capability, is_text, f"{form} {kernels} {symbols or 'fixed'}".encode())
        for unit, kernels in enumerate(["scale add", "find_negative"])
        for capability, is_text, form in forms
    ]
    code = DeviceCode(tuple(images), {"scale": 0, "add": 0, "find_negative": 1})
    program = Program((x, bias), (y,), symbols, (), steps)
    target = CompileOptions("cuda", cc=cc).find_target()
    return write_library(program, {}, path, target, code=code)
