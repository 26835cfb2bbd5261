"""Lists the public names. After adding one, record it: python -m tests.compatibility.surface"""

import dataclasses
import dis
import enum
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

from typer.main import get_command

import nnkiln
from nnkiln.cli.app import app

RECORD = Path(__file__).with_name("released_names.txt")
SEPARATOR = "; "
# Names below the top that the manual mentions.
DEEPER = [
    "runtime.description.read_description",
    "targets.emulation.load_or_emulate",
    "tuning.plot.save_plot",
]
# A result from anywhere else, such as the compiler's own graph, is opaque.
PUBLIC_RESULTS = r"nnkiln\.(?!ir|schedules|compiler\.(?!frontends\.nnrt))"


def surface():
    """Return, by name, a function's parameters or else a set of members."""
    found = {}
    _module(nnkiln, found)
    for name in DEEPER:
        module, _, function = f"nnkiln.{name}".rpartition(".")
        _function(f"nnkiln.{name}", getattr(import_module(module), function), found)
    for name, command in get_command(app).commands.items():
        options = [p for p in command.params if p.param_type_name == "option"]
        arguments = [p for p in command.params if p not in options]
        found[f"nnkiln {name}()"] = [
            *(_setting(f"argument{i}", p) for i, p in enumerate(arguments)),
            "*",
            *(_setting(flag, p) for p in options for flag in (*p.opts, *p.secondary_opts)),
        ]
    return found


def breaks(released, present):
    """Yield each way in which a program written for `released` could fail with `present`."""
    for name, old in released.items():
        new = present.get(name)
        if new is None:
            yield f"{name} is gone"
            continue
        for item in old:
            if item not in new and not any(other.startswith(f"{item}=") for other in new):
                yield f"{name} has lost {item}, or changed its value"
        if not name.endswith("()"):
            continue
        order = [[item.partition("=")[0] for item in items] for items in (old, new)]
        places = order[0].index("*")
        if order[0][:places] != order[1][:places]:
            yield f"{name} takes its arguments in another order"
        for item in new:
            if "=" not in item and not item.startswith("*") and item not in old:
                yield f"{name} now requires {item}"


def read_record():
    rows = (line.partition(": ") for line in RECORD.read_text().splitlines())
    return {name.rstrip(":"): rest.split(SEPARATOR) if rest else [] for name, _, rest in rows}


def _setting(name, parameter):
    return name if parameter.required else f"{name}={_text(parameter.default)}"


def _text(value):
    if inspect.isfunction(value):
        return value.__name__
    return repr(value.value if isinstance(value, enum.Enum) else value)


def _module(module, found):
    public = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", "") == module.__name__
    ]
    found[module.__name__] = sorted(public)
    for name in public:
        value = getattr(module, name)
        if inspect.ismodule(value):
            _module(value, found)
        elif inspect.isclass(value):
            _class(value, found, is_constructed=value is not nnkiln.Network)
        else:
            _function(f"{module.__name__}.{name}", value, found)


def _function(name, function, found):
    signature, positional, named = inspect.signature(function), [], []
    for p in signature.parameters.values():
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={_text(p.default)}"
        if p.name != "self":
            (named if p.kind >= p.KEYWORD_ONLY else positional).append(stars + p.name + default)
    found[f"{name}()"] = [*positional, "*", *named]
    _results(signature.return_annotation, function.__module__, found)


def _results(annotation, module, found):
    """What a public call returns is public too."""
    for word in re.findall(r"\w+", str(annotation)):
        value = getattr(sys.modules[module], word, None)
        if inspect.isclass(value) and re.match(PUBLIC_RESULTS, value.__module__):
            _class(value, found, is_constructed=False)


def _class(kind, found, is_constructed):
    name = kind.__name__
    if issubclass(kind, enum.Enum):
        found[name] = [f"{key}={member.value!r}" for key, member in kind.__members__.items()]
        return
    if is_constructed and inspect.isfunction(kind.__init__):
        _function(name, kind, found)
    if name in found:
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("nnkiln.")]
    members = {key for base in ours for key in vars(base)}
    if inspect.isfunction(kind.__init__):
        members |= {
            step.argval
            for step in dis.get_instructions(kind.__init__)
            if step.opname == "STORE_ATTR"
        }
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    members |= {field.name for field in fields}
    found[name] = sorted(key for key in members if key[0] != "_" or key == "__enter__")
    for field in fields:
        if field.name[0] != "_":
            _results(field.type, kind.__module__, found)
    for key in found[name]:
        if callable(method := getattr(kind, key, None)) and key[0] != "_":
            _function(f"{name}.{key}", method, found)


if __name__ == "__main__":
    present = surface()
    if RECORD.exists() and (problems := list(breaks(read_record(), present))):
        sys.exit("\n".join(problems))
    lines = (f"{name}: {SEPARATOR.join(items)}".rstrip() for name, items in sorted(present.items()))
    RECORD.write_text("".join(f"{line}\n" for line in lines))
