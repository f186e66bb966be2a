"""Describes the public API, and finds the changes to it that would break a program.

`python -m tests.public_api` adds what is new to `public_api.txt`, and refuses to drop anything.
"""

import ast
import enum
import importlib
import inspect
import json
import pkgutil
import sys
import textwrap
from pathlib import Path

import click

import trioruntime
from trioruntime.cli import main

PINNED = Path(__file__).with_name("public_api.txt")

Parameter = inspect.Parameter
POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")
# Programs receive instances of these classes and never call them, so their constructors may change.
NOT_CONSTRUCTED = {"Fault", "LocalQueue", "Message", "Session", "Transaction"}
PROTOCOL_METHODS = {
    f"__{name}__" for name in ("call", "getitem", "iter", "enter", "exit", "aenter", "aexit")
}


def find_packages():
    found = pkgutil.iter_modules(trioruntime.__path__, "trioruntime.")
    return ["trioruntime", *(each.name for each in found if "._" not in each.name)]


def describe_api():
    """Return a description of each public name, member, command and flag, by its full name."""
    api = {}
    for package in find_packages():
        module = importlib.import_module(package)
        for name in module.__all__:
            api.update(describe_object(f"{package}.{name}", getattr(module, name)))
    api.update(describe_command("$ trioruntime", main))
    return api


def describe_object(path, value):
    if inspect.isclass(value):
        yield from describe_class(path, value)
    elif inspect.isfunction(value):
        yield path, describe_function(value)
    else:
        yield path, {}


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "trioruntime"


def describe_class(path, cls):
    bases = [each.__name__ for each in cls.__mro__[1:-1] if is_public_base(each)]
    description = {"bases": bases}
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            yield f"{path}.{name}", {"value": member.value}
    elif cls.__name__ in NOT_CONSTRUCTED:
        pass
    elif inspect.isfunction(cls.__init__) and not getattr(cls, "_is_protocol", False):
        description["parameters"] = describe_parameters(cls.__init__)[1:]
    elif hasattr(cls, "__struct_fields__") or issubclass(cls, tuple):
        description["parameters"] = describe_parameters(cls)
    yield path, description
    for owner in filter(is_ours, cls.__mro__):
        for name in [*vars(owner), *inspect.get_annotations(owner), *assigned_in_init(owner)]:
            if name.startswith("_") and name not in PROTOCOL_METHODS:
                continue
            member = inspect.getattr_static(cls, name, None)
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function):
                yield f"{path}.{name}", describe_function(function)
            elif not isinstance(member, enum.Enum) and name not in getattr(cls, "__members__", ()):
                yield f"{path}.{name}", {}


def is_public_base(cls):
    """Say whether a program may rely on this base class, as an `except` clause does."""
    if not is_ours(cls):
        return cls.__module__ == "builtins"
    package = importlib.import_module(cls.__module__.partition("._")[0])
    return cls.__name__ in package.__all__


def assigned_in_init(cls):
    """Return the attributes of `self` that the constructor of *cls* assigns."""
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or init.__code__.co_filename.startswith("<"):
        return []  # A generated constructor has no source, and assigns only annotated fields.
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


def describe_function(function):
    return {
        "async": inspect.iscoroutinefunction(function),
        "parameters": describe_parameters(function),
    }


def describe_parameters(function):
    """Return `[name, kind]` for each parameter, with its default as a third item if it has one."""
    described = []
    for each in inspect.signature(function).parameters.values():
        default = [] if each.default is Parameter.empty else [describe_default(each.default)]
        described.append([each.name, each.kind.name.lower(), *default])
    return described


def describe_default(value):
    """Return text that is equal for equal defaults, in every process and version of Python."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(describe_default, value))})"
    return "<object>"


def describe_command(path, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    required = [each.opts[0] for each in command.params if each.required]
    yield path, {"required": required}
    for position, argument in enumerate(arguments, 1):
        yield f"{path} argument {position}", {"nargs": argument.nargs}
    for option in command.params:
        if isinstance(option, click.Option):
            given = isinstance(option.default, int | float | str) and not option.is_flag
            description = {
                "flag": option.is_flag,
                "default": describe_default(option.default if given else None),
                "choices": list(getattr(option.type, "choices", ())),
            }
            for flag in option.opts + option.secondary_opts:
                yield f"{path} {flag}", description
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def find_breaks(pinned, current):
    """Return a sentence for each way in which *current* breaks a program written for *pinned*."""
    breaks = []
    for path, old in pinned.items():
        if path not in current:
            breaks.append(f"{path} is gone")
            continue
        for key, was in old.items():
            now = current[path].get(key)
            if key == "parameters":
                problems = compare_parameters(was, now or [])
            elif key in ("bases", "choices"):
                problems = [f"{each} is not among its {key}" for each in was if each not in now]
            elif key == "required":
                problems = [f"{each} is now required" for each in now if each not in was]
            else:
                problems = [] if now == was else [f"{key} was {was!r} and is {now!r}"]
            breaks.extend(f"{path}: {problem}" for problem in problems)
    return breaks


def compare_parameters(old, new):
    matched = set()
    for position, (name, kind, *default) in enumerate(old):
        if kind in VARIADIC:
            found = [each for each in new if each[1] == kind]
        elif kind == "positional_only":
            found = new[position : position + 1]
        else:
            found = [each for each in new if each[0] == name]
        if not found:
            yield f"{name} is gone"
            continue
        new_name, new_kind, *new_default = found[0]
        matched.add(new_name)
        if new_kind != kind and new_kind != "positional_or_keyword":
            yield f"{name} was {kind} and is {new_kind}"
        elif kind in (*POSITIONAL, "var_positional") and new.index(found[0]) != position:
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"the default of {name} was {default[0]} and is {(new_default or ['gone'])[0]}"
    for name, kind, *default in new:
        if name not in matched and not default and kind not in VARIADIC:
            yield f"{name} is new and required"


def read_pinned(file):
    """Return the descriptions in *file*, each line of which is a name, a tab and a JSON object."""
    lines = (line.split("\t") for line in file.read_text().splitlines())
    return {path: json.loads(description) for path, description in lines}


def refresh(file):
    """Pin the present API in *file*, or exit with the breaks and leave the file as it is."""
    current = describe_api()
    if breaks := find_breaks(read_pinned(file), current):
        sys.exit("\n".join(["Nothing was pinned, because programs would break:", *breaks]))
    file.write_text("".join(f"{path}\t{json.dumps(current[path])}\n" for path in sorted(current)))


if __name__ == "__main__":
    refresh(PINNED)
