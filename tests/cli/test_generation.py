"""`generate`, and the other commands on a library with state. ONNX Runtime runs with no cache."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.runtime.session import Session
from nnkiln.tools import tokenizing
from small_models import decoder, save_byte_tokenizer

PROMPT = "Once upon a time"


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    onnx.save(decoder(), folder / "model.onnx")
    save_byte_tokenizer(folder / "tokenizer.json")
    command("compile", folder / "model.onnx", "-o", folder / "model.so", "--state", "auto")
    return folder


def logits_after(tokens):
    peer = onnxruntime.InferenceSession(decoder().SerializeToString())
    ids, empty = np.array([list(tokens)]), np.zeros((1, 1, 0, 16), "f")
    feed = [ids, np.ones_like(ids), np.arange(len(tokens))[None], empty, empty]
    names = [x.name for x in peer.get_inputs()]
    return peer.run(["logits"], dict(zip(names, feed, strict=True)))[0][0, -1]


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT * 33], ids=["short", "in chunks"])
def test_greedy_text(folder, prompt):
    expected = bytes(greedy(prompt.encode(), 24)).decode()
    words = ("generate", folder / "model.so", "--tokenizer", folder, "--prompt", prompt)
    found = answer(*words, "--tokens", 24)
    assert (found["text"], found["tokens"]) == (expected, 24)
    assert command(*words, "--tokens", 24).stdout_bytes.decode() == f"{expected}\n"


def test_a_split_character_comes_whole(folder):
    pieces = tokenizing.Tokenizer(folder).decode([40], "é€a".encode())
    assert list(pieces) == ["", "é", "", "", "€", "a"]


@pytest.mark.parametrize("source", ["generation_config", "tokenizer_config", "stop"])
def test_the_end_of_the_text(folder, source, tmp_path):
    tokens = greedy(PROMPT.encode(), 6)
    end, name = tokens[-1], f"<0x{tokens[-1]:02X}>"
    configs = {"generation_config": {"eos_token_id": [999, end]}}
    configs["tokenizer_config"] = {"eos_token": {"content": name}}
    (tmp_path / f"{source}.json").write_text(json.dumps(configs.get(source)))
    shutil.copy(folder / "tokenizer.json", tmp_path)
    stop = [name] if source == "stop" else []
    pieces = nnkiln.generate(folder / "model.so", tmp_path, PROMPT, stop=stop)
    assert len(list(pieces)) == tokens.index(end)


def test_draws_follow_the_softmax_and_the_seed(folder, monkeypatch):
    monkeypatch.setattr(tokenizing.Tokenizer, "decode", lambda self, prompt, tokens: tokens)

    def drawn(seed, tokens=1):
        settings = {"tokens": tokens, "temperature": 0.2, "seed": seed}
        return list(nnkiln.generate(folder / "model.so", folder, PROMPT, **settings))

    assert drawn(1, 20) == drawn(1, 20) != drawn(2, 20)
    weights = np.exp(logits_after(PROMPT.encode()) / 0.2)
    likeliest = np.argsort(weights)[-8:]
    share = np.isin([drawn(seed) for seed in range(200)], likeliest).mean()
    assert abs(share - weights[likeliest].sum() / weights.sum()) < 0.1


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"prompt": ""}, "the prompt has no tokens"),
        ({"prompt": "\udc80"}, "valid Unicode"),
        ({"prompt": "a" * 590}, "out of range.*600"),
        ({"tokenizer": "absent.json"}, "cannot read absent.json"),
        ({"tokenizer": __file__}, "give the model's tokenizer.json"),
        ({"stop": ["<end>"]}, "has no token '<end>'"),
        ({"temperature": float("nan")}, "the temperature is nan"),
        ({"tokens": -1}, "tokens is -1"),
        ({"inputs": {"input_ids": [[1]]}}, 'a decoder takes "input_ids"'),
    ],
)
def test_refusals(folder, changed, message):
    settings = {"library": folder / "model.so", "tokenizer": folder, "prompt": PROMPT} | changed
    with pytest.raises(nnkiln.Error, match=message):
        list(nnkiln.generate(**settings))


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
def test_the_c_example(folder, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "c" / "generate.c"
    strict = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I", folder]
    subprocess.run(["cc", *strict, example, folder / "model.so", "-o", tmp_path / "a"], check=True)
    printed = subprocess.check_output([tmp_path / "a", "10", "5", "77", "100"], text=True)
    assert list(map(int, printed.split())) == greedy([5, 77, 100], 10)


def test_the_other_commands(folder):
    source, library = folder / "model.onnx", folder / "model.so"
    (logits,) = answer("run", library, "--shape", "input_ids=1x5")["outputs"]
    assert logits["shape"] == [1, 5, 128]
    verified = answer("verify", source, library)
    assert verified["passed"] and [x["name"] for x in verified["continued_outputs"]] == ["logits"]
    timed = answer("bench", source, library, "--against", "onnxruntime", "--seconds", 0.01)
    assert list(timed["timings"]) == ["nnkiln", "onnxruntime"]
    assert answer("profile", library, "--seconds", 0.01)["kernels"]
    assert "state past_key_values.0.value" in " ".join(command("inspect", library).output.split())
    assert "INPUT=OUTPUT" in command("compile", source, "--state", "past", status=2).output


def test_verify_finds_a_fault_that_only_a_session_has(folder, monkeypatch):
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: [y * 1.01 for y in run(self, feed)])
    (output,) = nnkiln.verify(folder / "model.onnx", folder / "model.so").outputs
    assert output.problem.endswith("in a session's second run")


@pytest.mark.slow
def test_tuning_and_emulation(folder, tmp_path):
    source, records = folder / "model.onnx", tmp_path / "records.jsonl"
    assert nnkiln.tune(source, records, seconds=3, state="auto").kernels
    library = nnkiln.compile(source, tmp_path / "arm.so", target="aarch64", state="auto")
    try:
        assert nnkiln.verify(source, library).passed
    except nnkiln.Error as error:
        if "apt install qemu" not in str(error):
            raise
        pytest.skip(str(error))
