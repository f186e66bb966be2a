"""Two rules for all of src/: a class alone assigns its fields, and imports form no circle."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

SOURCE = Path(__file__).parent.parent / "src" / "trioruntime"

# Attributes of other libraries' objects, which offer no method to call instead. Each key is the
# package in which the assignment is allowed, or "*" for any, and the attribute's name.
FOREIGN_ATTRIBUTES = {
    ("sqs", "context"): "Trio changes the context variables of a task by assignment.",
    ("_core", "token"): "trio.from_thread reads this from a thread-local object.",
    ("_core", "abandon_on_cancel"): "trio.from_thread reads this from a thread-local object.",
    ("_core", "cancel_register"): "trio.from_thread reads this from a thread-local object.",
    ("*", "deadline"): "Trio moves a cancel scope's deadline by assignment.",
    ("*", "relative_deadline"): "Trio moves a cancel scope's deadline by assignment.",
    ("*", "shield"): "Trio shields a cancel scope by assignment.",
    ("*", "__cause__"): "This chains an exception that is stored to be raised later.",
    ("bridge", "__name__"): "A generated function is named after the one that it wraps.",
    ("_core", "__qualname__"): "Python names a coroutine by this attribute in its warnings.",
    ("_core", "__code__"): "Python 3.11 has no other way to mark a coroutine function.",
    ("bridge", "custom_sleep_data"): "Trio lets whoever puts a task to sleep assign this.",
    ("bridge", "policy"): "trio-asyncio keeps its event loop policy in a thread-local object.",
    ("http", "transport_stream"): "Trio cannot send close_notify without waiting or closing.",
    ("http", "context"): "Trio lets a task be given another context, here for each request.",
    ("cli", "lastResort"): "The logging module's fallback handler is a module attribute.",
    ("db", "args"): "An exception's text can be redacted only by assignment.",
    ("db", "hide_parameters"): "SQLAlchemy has no method that hides one error's parameters.",
    ("db", "statement"): "SQLAlchemy has no method that changes the SQL in an error's text.",
    ("db", "commit"): "SQLAlchemy has no hook that can replace a connection's commit.",
    ("outbox", "hide_parameters"): "SQLAlchemy has no method that hides one error's parameters.",
    ("aws", "verify_flags"): "The ssl module configures a context by assignment.",
    ("http", "max_concurrent_streams"): "h2 changes a setting by assignment.",
    ("http", "errorlog"): "anycorn's Config is filled in by assignment.",
    ("http", "include_server_header"): "anycorn's Config is filled in by assignment.",
    ("http", "websocket_ping_interval"): "anycorn's Config is filled in by assignment.",
    ("http", "h2_max_header_list_size"): "anycorn's Config is filled in by assignment.",
}

# The public `Component.app` is annotated with `App`, which is a subclass of `Component`.
ALLOWED_BACKWARD_IMPORT = ("trioruntime._core.component", "trioruntime._core.app")


def outside_assignments(source):
    """Return each attribute that *source* assigns or deletes on anything but `self` or `cls`."""
    return [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store | ast.Del)
        and ast.unparse(node.value) not in ("self", "cls")
    ]


def find_import_circle(package, ignoring=None):
    """Return the modules of one circle, each of which imports the next, or an empty list."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    sorter = graphlib.TopologicalSorter()
    for importer in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(importer)):
            if (importer, imported) != ignoring:
                sorter.add(imported, importer)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_a_field_is_assigned_only_by_its_own_class():
    paths = sorted(SOURCE.rglob("*.py"))
    assert paths
    violations = []
    for path in paths:
        relative = path.relative_to(SOURCE)
        package = relative.parts[0]
        for node in outside_assignments(path.read_bytes()):
            if not FOREIGN_ATTRIBUTES.keys() & {("*", node.attr), (package, node.attr)}:
                violations.append(f"{relative}:{node.lineno}: {ast.unparse(node)}")
    assert not violations, "Call a method of the owner instead:\n" + "\n".join(violations)


@pytest.mark.parametrize(
    ("statement", "found"),
    [
        ("lease.lost = True", ["lost"]),
        ("lease.count += 1", ["count"]),
        ("lease.count: int = 1", ["count"]),
        ("del lease.body", ["body"]),
        ("first, lease.body = pair", ["body"]),
        ("self.lease.lost = True", ["lost"]),
        ("self.lost = lease.lost", []),
        ("cls.count += 1", []),
    ],
)
def test_every_form_of_outside_assignment_is_found(statement, found):
    assert [node.attr for node in outside_assignments(statement)] == found


def test_imports_form_no_circle():
    circle = find_import_circle("trioruntime", ignoring=ALLOWED_BACKWARD_IMPORT)
    assert not circle, " -> ".join(circle)


def test_a_circle_through_a_type_checking_import_is_found(tmp_path, monkeypatch):
    package = tmp_path / "circular"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from . import second\n")
    (package / "second.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from . import first\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_import_circle("circular")) == {"circular.first", "circular.second"}
    assert find_import_circle("circular", ignoring=("circular.second", "circular.first")) == []
