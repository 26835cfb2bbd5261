import re
import subprocess
from pathlib import Path

import numpy as np

from .programs import SCALE, layer_answer, scaling

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STRICT = ("-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_example_runs_a_named_model(cc, layer_library, tmp_path):
    naming = ['-DMODEL_HEADER="layer.h"', "-DMODEL=nnkiln_model_layer", "-I", layer_library.parent]
    example = ROOT / "examples" / "c" / "run_model.c"
    cc("-std=c99", *STRICT, *naming, example, layer_library, "-o", tmp_path / "main")
    lines = run(tmp_path / "main", "2").stdout.splitlines()
    assert [line.partition("]")[0] for line in lines] == ["total [2, 4", "squashed [2, 4"]
    printed = [[float(word) for word in line.partition("]")[2].split()] for line in lines]
    expected = np.reshape(layer_answer(np.ones((2, 4)), 1), (2, 8))
    np.testing.assert_allclose(printed, expected, rtol=1e-5)
    refused = run(tmp_path / "main", "100001")
    assert refused.returncode == 1 and "rows from 0 to 100000" in refused.stderr


def test_the_manuals_program_runs_also_on_its_own_executor(cc, build, tmp_path):
    manual, library = (ROOT / "docs" / "c.md").read_text(), build(scaling())
    program, executor = re.findall(r"```c\n(.*?)```", manual, re.DOTALL)
    threaded = program.replace("int main", f"{executor}int main")
    threaded = threaded.replace("create(2,", "create_with_executor(&executor,")
    for text, options in [(program, STRICT), (threaded, ["-fopenmp"])]:
        (tmp_path / "main.c").write_text(text)
        cc("-std=c99", *options, tmp_path / "main.c", library, "-o", tmp_path / "main")
        assert float(run(tmp_path / "main").stdout) == 8 * SCALE[3]


def test_two_models_link_into_one_cpp_program_and_a_third_is_opened(cc, build, tmp_path):
    names = ("first.so", "second-v2.so", "third.so")
    libraries = [build(scaling(SCALE * factor), name) for factor, name in enumerate(names, 1)]
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include <dlfcn.h>
        #include "first.h"
        #include "second-v2.h"
        static void show(const nnkiln_model *model) {
          nnkiln_context *context;
          float x[4] = {1, 1, 1, 1}, y[4] = {};
          int64_t shape[] = {1, 4};
          nnkiln_input input = {x, sizeof x};
          nnkiln_output output = {y, sizeof y};
          model->create(1, &context);
          model->set_input_shape(context, 0, shape, 2);
          model->run(context, &input, &output);
          model->destroy(context);
          std::printf("%g ", y[3]);
        }
        int main(int, char **argv) {
          show(nnkiln_model_first());
          show(nnkiln_model_second_v2());
          void *found = dlsym(dlopen(argv[1], RTLD_NOW), "nnkiln_get_model");
          show(reinterpret_cast<decltype(&nnkiln_get_model)>(found)());
        }
    """)
    files = [tmp_path / "main.cpp", *libraries[:2]]
    cc("-std=c++11", *STRICT, *files, "-ldl", "-o", tmp_path / "main", compiler="c++")
    assert run(tmp_path / "main", libraries[2]).stdout.split() == ["3", "6", "9"]
