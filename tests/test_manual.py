"""The manual's examples run, their own assertions hold, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import nnkiln
from mindspore_files import File as MindsporeFile
from nnkiln.cli.app import app
from releases import RELEASES, unpack
from small_models import decoder, model, save_byte_tokenizer
from tflite_files import File

ROOT = Path(__file__).parents[1]


def pages(root):
    return {path.name: path for path in [root / "README.md", *sorted(root.glob("docs/*.md"))]}


PAGES = pages(ROOT)
# Commands that need a farm, a vendor's SDK or a GPU are only parsed. Other tests run them.
ELSEWHERE = re.compile(r"--scheduler|\$OHOS_SDK|--target cuda")
BRIEFLY = {"bench": ["--seconds", "0.01"], "tune": ["--seconds", "0.1"]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, program):
    """Yield the words of each line that calls `program`, and the number of its block."""
    for number, block in enumerate(blocks(page, "sh")):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith(f"{program} "):
                yield number, shlex.split(line, comments=True)[1:]


def enter_with_example_files(folder, monkeypatch):
    """Make the files that the examples name. The model is small_convnet's in all but its layers."""
    monkeypatch.chdir(folder)
    text = """g (float[1, 3, 96, 96] image) => (float[1, 10] probabilities) {
        a = GlobalAveragePool(image)  b = Flatten(a)  probabilities = MatMul(b, w)
    }"""
    onnx.save(model(text, w=(3, 10)), "model.onnx")
    np.savez("in.npz", image=np.ones((1, 3, 96, 96), "f"))
    Path("feeds").mkdir()
    for level in 1, 2, 3:
        np.savez(f"feeds/{level}.npz", image=np.full((1, 3, 96, 96), level, "f"))
    Path("smollm").mkdir()
    onnx.save(decoder(), "smollm/model.onnx")
    save_byte_tokenizer(Path("smollm/tokenizer.json"))
    lite = File()
    lite.output(lite.op("TANH", [lite.input((1, 4))]))
    lite.save(Path("model.tflite"))
    spore = MindsporeFile()
    x = spore.input((1, 4))
    spore.output(spore.op("Neg", [x]))
    spore.save(Path("model.ms"))
    np.savez("answers.npz", in0=x.value, out0=-x.value)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    enter_with_example_files(tmp_path, monkeypatch)


def run_python_examples(page, root, monkeypatch):
    """`root` has the source that the page was written for, and may quote."""
    tune = partial(nnkiln.tune, seconds=0.1)
    monkeypatch.setattr(nnkiln, "tune", lambda *arguments, seconds: tune(*arguments))
    names = {"nnkiln": nnkiln}
    if page.name == "onnx.md":
        source = model(
            "g (int64[batch, n] input_ids) => (int64[batch, n] y) { y = Neg(input_ids) }"
        )
        onnx.save(source, "model.onnx")
        names |= {"model": source, "x": np.ones((1, 3), "int64")}
    for block in blocks(page, "python"):
        if block.startswith(("@converter", "@contrib")):
            sources = root.glob("compiler/frontends/*/converters/*.py")
            assert any(block in path.read_text() for path in sources)
        else:
            exec(compile(block, page.name, "exec"), names)


def run_commands(page):
    group, unrunnable, lacking = get_command(app), set(), []
    for block, (name, *words) in commands(page, "nnkiln"):
        if ELSEWHERE.search(" ".join(words)):
            unrunnable.add(block)
        if block in unrunnable:
            group.commands[name].make_context(name, words)
            continue
        result = CliRunner().invoke(app, [name, *words, *BRIEFLY.get(name, [])])
        if result.exit_code and "apt install qemu" in result.output:
            lacking.append(result.output)
        else:
            assert result.exit_code == 0, (words, result.output)
    if lacking:  # only now, so that the other commands are still checked
        pytest.skip(lacking[0])


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(PAGES[name], "python") and name != "architecture.md"]
)
def test_python_examples(name, folder, monkeypatch):
    run_python_examples(PAGES[name], ROOT, monkeypatch)


@pytest.mark.parametrize("name", [name for name in PAGES if any(commands(PAGES[name], "nnkiln"))])
def test_commands(name, folder):
    run_commands(PAGES[name])


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack(RELEASES[-1], tmp_path_factory.mktemp("release"))


@pytest.mark.slow
@pytest.mark.parametrize("language", ["python", "sh"])
def test_the_examples_of_the_last_release_still_run(release, language, tmp_path, monkeypatch):
    """architecture.md is left out: it is about the source, which is private."""
    released = [page for name, page in pages(release).items() if name != "architecture.md"]
    with_examples = [page for page in released if blocks(page, language)]
    assert len(with_examples) >= 5
    for page in with_examples:
        (tmp_path / page.stem).mkdir()
        with monkeypatch.context() as patch:
            enter_with_example_files(tmp_path / page.stem, patch)
            if language == "python":
                run_python_examples(page, release, patch)
            else:
                run_commands(page)


def test_make_has_every_target_that_is_mentioned():
    text = "".join(path.read_text() for path in PAGES.values())
    mentioned = set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE))
    present = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert "demo" in mentioned and mentioned <= present


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in PAGES.values():
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the new target is an x86-64")
def test_adding_an_operator_a_schedule_and_a_target(tmp_path):
    package = tmp_path / "source" / "nnkiln"
    shutil.copytree(ROOT / ".dev" / "nnkiln", package)
    for block in blocks(PAGES["architecture.md"], "python"):
        path = package / block.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(exist_ok=True)
        path.write_text(block)
    for block in blocks(PAGES["architecture.md"], "diff"):
        name, *lines = block.splitlines()
        old, new = ("\n".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        path = package / name.removeprefix("# ")
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))
    program = """
import pathlib, runpy, sys
runpy.run_path(sys.argv[1])["test_additions"](pathlib.Path.cwd())
"""
    command = [sys.executable, "-c", program, package / "tests" / "test_additions.py"]
    environment = {**os.environ, "PYTHONPATH": f"{package.parent}:{ROOT / 'tests'}"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)


def test_the_custom_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_operator.py"), run_name="__main__")
    assert capsys.readouterr().out == "Builder: matches NumPy\nONNX: matches NumPy\n"
