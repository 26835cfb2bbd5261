"""Builds and runs C programs against the folder that `nnkiln.ndk` wrote."""

import shutil
import subprocess

import pytest


def cc(*arguments, compiler=("cc",)):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    done = subprocess.run([*compiler, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def link(source, ndk, program, *options, compiler=("cc",)):
    folders = [f"-I{ndk.include}", f"-L{ndk.lib}", f"-Wl,-rpath,{ndk.lib}"]
    libraries = ["-lneural_network_runtime", "-lneural_network_core"]
    strict = ["-Wall", "-Wextra", "-Werror"]
    cc(*strict, *options, source, *folders, *libraries, "-o", program, compiler=compiler)
    return program


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
