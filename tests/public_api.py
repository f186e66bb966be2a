"""Lists the public names and their parameters, and finds the changes that would break a program.

`python -m tests.public_api` adds what is new to `public_api.txt`. It records a removal, or another
change that breaks a call, only when it is given `--allow-breaks`.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple, Unpack, get_args, get_origin

import click

import trioruntime
from trioruntime.cli import main

PINNED = Path(__file__).with_name("public_api.txt")

POSITIONAL = ("positional_only", "positional_or_keyword")
STARS = {"var_positional": "*", "var_keyword": "**"}
# Programs receive instances of these classes and never call them, so their constructors may change.
NOT_CONSTRUCTED = {"Fault", "LocalQueue", "Message", "Session", "Transaction"}
PROTOCOL_METHODS = {
    f"__{name}__" for name in ("call", "getitem", "iter", "enter", "exit", "aenter", "aexit")
}


class Parameter(NamedTuple):
    name: str
    kind: str  # The name of a kind of `inspect.Parameter`, in lower case.
    optional: bool


def find_packages():
    found = pkgutil.iter_modules(trioruntime.__path__, "trioruntime.")
    return ["trioruntime", *(each.name for each in found if "._" not in each.name)]


def describe_api():
    """Return the parameters of each public name, member and command, by its full name."""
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
        yield path, describe_parameters(value)
    else:
        yield path, []


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "trioruntime"


def describe_class(path, cls):
    yield path, describe_constructor(cls)
    for name in getattr(cls, "__members__", ()):
        yield f"{path}.{name}", []
    for owner in filter(is_ours, cls.__mro__):
        for name in [*vars(owner), *inspect.get_annotations(owner), *assigned_in_init(owner)]:
            if name.startswith("_") and name not in PROTOCOL_METHODS:
                continue
            member = inspect.getattr_static(cls, name, None)
            function = getattr(member, "__func__", member)
            parameters = describe_parameters(function) if inspect.isfunction(function) else []
            yield f"{path}.{name}", parameters


def describe_constructor(cls):
    if issubclass(cls, enum.Enum) or cls.__name__ in NOT_CONSTRUCTED:
        return []
    if inspect.isfunction(cls.__init__) and not getattr(cls, "_is_protocol", False):
        return describe_parameters(cls.__init__)[1:]
    if hasattr(cls, "__struct_fields__") or issubclass(cls, tuple):
        return describe_parameters(cls)
    return []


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


def describe_parameters(function):
    """Return the parameters of *function*, with a keyword for each key of an unpacked TypedDict."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and (options := find_unpacked(function, each.annotation)):
            parameters += [Parameter(k, "keyword_only", False) for k in options.__required_keys__]
            parameters += [Parameter(k, "keyword_only", True) for k in options.__optional_keys__]
        else:
            optional = each.default is not each.empty
            parameters.append(Parameter(each.name, each.kind.name.lower(), optional))
    return in_order(parameters)


def find_unpacked(function, annotation):
    """Return the TypedDict of an annotation such as `Unpack[Options]`, and otherwise None."""
    if isinstance(annotation, str) and annotation.startswith("Unpack["):
        annotation = eval(annotation, inspect.unwrap(function).__globals__)
    if get_origin(annotation) is not Unpack:
        return None
    (options,) = get_args(annotation)
    return get_origin(options) or options


def in_order(parameters):
    """Sort the keyword-only parameters by name, since no call depends on their order."""
    keywords = sorted(each for each in parameters if each.kind == "keyword_only")
    return [keywords.pop(0) if each.kind == "keyword_only" else each for each in parameters]


def describe_command(path, command):
    """Describe a command as a function: its arguments are positional, and its flags keywords."""
    arguments, flags = [], []
    for each in command.params:
        if isinstance(each, click.Option):
            names = each.opts + each.secondary_opts
            flags += [Parameter(name, "keyword_only", not each.required) for name in names]
        elif each.nargs == -1:
            arguments.append(Parameter(each.name, "var_positional", False))
        else:
            arguments.append(Parameter(each.name, "positional_only", not each.required))
    yield path, in_order(arguments + flags)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", subcommand)


def find_breaks(pinned, current):
    """Return a sentence for each way in which *current* breaks a program written for *pinned*."""
    breaks = []
    for path, old in pinned.items():
        if path in current:
            breaks += [f"{path}: {problem}" for problem in compare_parameters(old, current[path])]
        else:
            breaks.append(f"{path} is gone")
    return breaks


def compare_parameters(old, new):
    matched = set()
    for position, was in enumerate(old):
        if was.kind in STARS:
            found = [each for each in new if each.kind == was.kind]
        elif was.kind == "positional_only":
            found = new[position : position + 1]
        else:
            found = [each for each in new if each.name == was.name]
        if not found:
            yield f"{was.name} is gone"
            continue
        now = found[0]
        matched.add(now)
        if now.kind not in (was.kind, "positional_or_keyword"):
            yield f"{was.name} was {was.kind} and is {now.kind}"
        elif was.kind in (*POSITIONAL, "var_positional") and new.index(now) != position:
            yield f"{was.name} has moved"
        if was.optional and not now.optional:
            yield f"{was.name} was optional and is required"
    for each in new:
        if each not in matched and not each.optional and each.kind not in STARS:
            yield f"{each.name} is new and required"


def format_line(path, parameters):
    """Return a line such as `f(a, /, b=, *, c=)`, in which `=` marks an optional parameter."""
    words = [STARS.get(each.kind, "") + each.name + "=" * each.optional for each in parameters]
    kinds = [each.kind for each in parameters]
    if "keyword_only" in kinds and "var_positional" not in kinds:
        words.insert(kinds.index("keyword_only"), "*")
    if "positional_only" in kinds:
        words.insert(kinds.count("positional_only"), "/")
    return f"{path}({', '.join(words)})" if words else path


def parse_line(line):
    """Return the path and the parameters from which `format_line` made *line*."""
    path, _, signature = line.removesuffix(")").partition("(")
    words = signature.split(", ") if signature else []
    kind = "positional_only" if "/" in words else "positional_or_keyword"
    parameters = []
    for word in words:
        if word == "/":
            kind = "positional_or_keyword"
        elif word.startswith("**"):
            parameters.append(Parameter(word[2:], "var_keyword", False))
        elif word.startswith("*"):
            kind = "keyword_only"
            if word != "*":
                parameters.append(Parameter(word[1:], "var_positional", False))
        else:
            parameters.append(Parameter(word.removesuffix("="), kind, word.endswith("=")))
    return path, parameters


def read_pinned(file):
    return dict(map(parse_line, file.read_text().splitlines()))


@click.command()
@click.option("--allow-breaks", is_flag=True, help="Record removals and other breaks too.")
@click.option("--file", type=Path, default=PINNED, hidden=True)
def pin(allow_breaks, file):
    """Write the public names and their parameters to tests/public_api.txt."""
    current = describe_api()
    if breaks := find_breaks(read_pinned(file), current):
        click.echo("\n".join(breaks))
        if not allow_breaks:
            sys.exit("Nothing was pinned. If these breaks are meant, add --allow-breaks.")
        click.echo("Give an upgrade step in CHANGELOG.md for each that the manual described.")
    file.write_text("".join(f"{format_line(path, current[path])}\n" for path in sorted(current)))


if __name__ == "__main__":
    pin()
