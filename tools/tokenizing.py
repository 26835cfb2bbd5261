"""A Hugging Face tokenizer, and what the files beside it say about the ends of a text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..runtime.errors import Error, ReturnCode
from .libraries import File

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONFIGS = ("generation_config.json", "genai_config.json", "tokenizer_config.json", "config.json")


class Tokenizer:
    def __init__(self, path: File) -> None:
        try:
            import tokenizers
        except ImportError as error:
            remedy = 'install it with: pip install "nnkiln[generate]"'
            message = f"cannot import tokenizers ({error}); {remedy}"
            raise Error(message, ReturnCode.UNSUPPORTED) from None
        self._path = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
        try:
            self._tokenizer = _without_limits(tokenizers.Tokenizer.from_file(str(self._path)))
        except Exception as error:  # it raises nothing more specific
            code = ReturnCode.INVALID_FILE if self._path.is_file() else ReturnCode.INVALID_PATH
            message = f"cannot read {self._path}: {error}; give the model's tokenizer.json"
            raise Error(message, code) from None

    def encode(self, text: str) -> list[int]:
        """An empty text is the token that begins one."""
        try:
            tokens: list[int] = self._tokenizer.encode(text).ids
        except (TypeError, ValueError):
            raise Error(f"the prompt is {text!r:.80}; give text that is valid Unicode") from None
        if not tokens and not (tokens := self._configured("bos")[:1]):
            raise Error("the prompt has no tokens, and the model names none to begin with")
        return tokens

    def decode(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text of each token after the prompt. A split character comes with its last."""
        # Its `DecodeStream` does this, but is called in another way in each major version.
        shown, waiting = list(prompt), []
        for token in tokens:
            waiting.append(token)
            # Whether a token's text starts with a space may depend on those before it.
            before, after = map(self._tokenizer.decode, (shown, shown + waiting))
            if len(after) <= len(before) or after.endswith(_INCOMPLETE):
                yield ""
            else:
                yield after[len(before) :]
                shown, waiting = waiting, []

    def stop_tokens(self, given: Iterable[str | int]) -> set[int]:
        """Return the tokens that end a text: those of the files, and these names or numbers."""
        found = set(self._configured("eos"))
        for name in given:
            token = name if isinstance(name, int) else self._tokenizer.token_to_id(name)
            if token is None and not str(name).isdecimal():
                raise Error(f"{self._path} has no token {name!r}; give one's text or its number")
            found.add(int(name) if token is None else token)
        return found

    def _configured(self, role: str) -> list[int]:
        found: list[Any] = []
        for name in _CONFIGS:
            config = _read_config(self._path.with_name(name))
            numbers, text = config.get(f"{role}_token_id"), config.get(f"{role}_token")
            found += numbers if isinstance(numbers, list) else [numbers]
            text = text.get("content") if isinstance(text, dict) else text
            if isinstance(text, str):
                found.append(self._tokenizer.token_to_id(text))
        return [token for token in found if isinstance(token, int)]


def _without_limits(tokenizer: Any) -> Any:
    """Return what encodes a text whole and unpadded. From version 1 that is an object apart."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = f"cannot read {path}: {error}; repair it, or move it away from the tokenizer"
        raise Error(message, ReturnCode.INVALID_FILE) from None
    if isinstance(config, dict) and isinstance(config.get("model"), dict):
        config = config["model"]  # as ONNX Runtime's model builder nests it
    return config if isinstance(config, dict) else {}
