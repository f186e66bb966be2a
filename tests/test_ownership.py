"""Three rules for all of src/.

A package imports only what it may, imports form no circle, and a class alone assigns its fields.
"""

import ast
import copy
import graphlib
from pathlib import Path

import grimp
import pytest

SOURCE = Path(__file__).parent.parent / "src" / "trioruntime"

# The packages that each package may import, besides `trioruntime` and `lowlevel`. Each comes after
# those that it names, so imports run one way. It may use only their public names, except that every
# module of `_messaging` and `_sql` is shared.
MAY_IMPORT = {
    "_core": "",
    "lowlevel": "",
    "aws": "",
    "bridge": "",
    "telemetry": "",
    "_messaging": "aws",
    "_sql": "",
    "s3": "_messaging",
    "sqs": "_messaging aws",
    "sns": "_messaging aws s3",
    "process": "_messaging",
    "celery": "_messaging",
    "ecs": "_messaging sqs",
    "cloudwatch": "aws",
    "local": "aws",
    "http": "bridge",
    "db": "aws bridge",
    "outbox": "_messaging _sql db sns sqs",
    "limits": "_messaging _sql db",
    "testing": "_messaging local sqs",
    "cli": "_messaging _sql aws db limits local outbox sqs telemetry testing",
    "django": "_messaging _sql cli db limits outbox sqs",
}

# The private modules that other packages import, with those packages and the reason. This list only
# shrinks. Make a name public if a user's component needs it too, or move the code to `_messaging`.
EXCEPTIONS = {
    "_core.capacity": ("sqs", "A consumer takes its slots from a shared Capacity."),
    "_core.collector": ("http sqs", "They share the garbage collector's threshold."),
    "_core.completion": ("sqs", "A consumer asks whether a cancellation cut a handler short."),
    "_core.component": ("bridge cli sqs testing", "These run an App, or follow its whole stop."),
    "_core.context": ("sqs telemetry testing", "It names the running component and message."),
    "_core.cpus": ("cli process", "A pool and the command count a container's CPUs alike."),
    "_core.errors": ("http sqs", "The error of code that calls asyncio names the bridge."),
    "_core.extras": (
        "bridge celery cli db django http outbox process telemetry",
        "It names our own extras.",
    ),
    "_core.outages": ("sqs", "A consumer waits for the component that an error names."),
    "_core.portal": ("_messaging bridge db", "Threads and asyncio code wait for calls in Trio."),
    "_core.reporting": ("cli http process sqs telemetry", "It is the hook of an error tracker."),
    "_core.resource": ("bridge", "An asyncio resource is named as a Resource is."),
    "_core.runner": ("cli", "The command's flags have the runner's limits."),
    "_core.stacks": ("cli sqs testing", "Every report shows a task's stack in the same way."),
    "_core.threads": ("_messaging bridge db sqs", "These run code in threads, and show its stack."),
    "_core.transactions": ("db http", "A response waits for the transactions of its request."),
    "_core.trio_threads": ("bridge db sqs testing", "Trio's private names stand in this module."),
    "_core.unawaited": (
        "_messaging bridge db django outbox process sns sqs",
        "These check a handler for a missing await, or note a call without the cost of `watched`.",
    ),
    "_core.validation": ("_messaging db local outbox", "Their values follow Validator's rules."),
    "_core.workers": (
        "cli ecs http sqs telemetry",
        "These act differently when the process is one of several workers.",
    ),
    "aws._errors": ("_messaging cloudwatch sns sqs", "These make and reword the client's errors."),
    "aws._override": ("_messaging cli local", "These point clients at a stand-in for AWS."),
    "aws._rds": ("db", "An IAM token is signed with the client's keys."),
    "aws._s3": ("_messaging", "S3Payloads refuses the buckets that the client would."),
    "bridge._loop_call": ("http", "A request on a bridge's loop is a bridged call."),
    "bridge._loops": ("db", "A Database without a bridge opens a loop of its own."),
    "bridge._task": ("db http", "A transaction is an asyncio task, and a loop is lent sockets."),
    "db._blocking": ("django", "A DjangoDatabase runs its transactions in threads too."),
    "db._drivers": ("django", "Django uses the same drivers."),
    "db._errors": ("django", "The same codes of a driver mean an outage."),
    "db._interface": ("django limits outbox", "It is all that these need of a kind of database."),
    "db._redaction": ("django", "The same texts of a driver may quote a row."),
    "db._thread_transaction": ("django", "A cancellation races with a commit in the same way."),
    "db._urls": ("cli", "The commands read a URL as a database does."),
    "limits._admin": ("cli", "It holds the SQL of the limits' commands."),
    "limits._tables": ("cli django", "Commands and migrations use the tables without a consumer."),
    "outbox._admin": ("cli", "It holds the SQL of the outbox's commands."),
    "outbox._tables": ("cli django", "Commands and migrations use the tables without an Outbox."),
    "sqs._consumer.consumer": ("ecs", "TaskProtection adds a gate to its consumers."),
    "sqs._dead_letters": ("cli", "A redrive copies a message as a consumer does."),
    "sqs._queue": ("cli", "The queue commands call SQS without a consumer."),
}

# Attributes of other libraries' objects, which offer no method to call instead. Each key is the
# package in which the assignment is allowed, or "*" for any, and the attribute's name.
FOREIGN_ATTRIBUTES = {
    ("sqs", "context"): "Trio changes the context variables of a task by assignment.",
    ("sqs", "atexit"): "weakref.finalize is told by assignment not to run at exit.",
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
    ("bridge", "name"): "sniffio has a loop say which library is running by assigning this.",
    ("bridge", "policy"): "trio-asyncio keeps its event loop policy in a thread-local object.",
    ("http", "transport_stream"): "Trio cannot send close_notify without waiting or closing.",
    ("http", "context"): "Trio lets a task be given another context, here for each request.",
    ("celery", "worker_fixup"): "Celery lets its Django fixup be replaced by assignment.",
    ("testing", "f_trace"): "Python traces a running frame once this is assigned.",
    ("testing", "f_trace_opcodes"): "Python traces each instruction once this is assigned.",
    ("testing", "rate"): "A MockClock is set by assignment.",
    ("testing", "autojump_threshold"): "A MockClock is set by assignment.",
    ("cli", "lastResort"): "The logging module's fallback handler is a module attribute.",
    ("db", "args"): "An exception's text can be redacted only by assignment.",
    ("db", "hide_parameters"): "SQLAlchemy has no method that hides one error's parameters.",
    ("db", "statement"): "SQLAlchemy has no method that changes the SQL in an error's text.",
    ("db", "commit"): "SQLAlchemy has no hook that can replace a connection's commit.",
    ("outbox", "hide_parameters"): "SQLAlchemy has no method that hides one error's parameters.",
    ("aws", "verify_flags"): "The ssl module configures a context by assignment.",
    ("http", "max_concurrent_streams"): "h2 changes a setting by assignment.",
    ("http", "request_class"): "Django's handler takes the class of its requests from this.",
    ("http", "terminated"): "anycorn's WorkerContext takes no event as an argument.",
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


def boundary_faults(graph, may_import, exceptions):
    """Return a line for each import that breaks the contract, and for each entry that is unused."""
    faults = []
    allowed = {(name, other) for name, others in may_import.items() for other in others.split()}
    order = list(may_import)
    for name, other in sorted(allowed):
        if other not in order[: order.index(name)]:
            faults.append(f"{name} must be listed after {other}")
    allowed |= {
        (name, module) for module, (names, _) in exceptions.items() for name in names.split()
    }
    unused = set(allowed)
    for importer in sorted(graph.modules - {"trioruntime"}):
        package = importer.split(".")[1]
        if package not in may_import:
            faults.append(f"{package} is not in MAY_IMPORT")
        for imported in sorted(graph.find_modules_directly_imported_by(importer)):
            module = imported.partition(".")[2]
            other = module.partition(".")[0]
            if other == package or (package, other) == ("lowlevel", "_core"):
                continue
            needed = set()
            if other not in ("", "lowlevel", "_core") or package in ("_core", "lowlevel"):
                needed.add((package, other))
            if other == "_core" or other not in (module, "_messaging", "_sql"):
                needed.add((package, module))
            unused -= needed
            if not needed <= allowed:
                faults.append(f"{importer} may not import {imported}")
    return faults + [f"{name} no longer imports {other}" for name, other in sorted(unused)]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("trioruntime", cache_dir=None)


def test_each_package_imports_only_what_it_may(graph):
    faults = boundary_faults(graph, MAY_IMPORT, EXCEPTIONS)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("importer", "imported", "is_allowed"),
    [
        ("sns._topic", "aws", True),
        ("sns._topic", "lowlevel", True),
        ("sns._topic", "_messaging.wire", True),
        ("sns._topic", "aws._errors", True),
        ("sns._topic", "aws._client", False),
        ("sns._topic", "sqs", False),
        ("sns._topic", "_core.runner", False),
        ("outbox._relay", "sqs._queue", False),
        ("aws._client", "_messaging.wire", False),
        ("_core.runner", "lowlevel", False),
        ("lowlevel", "aws", False),
    ],
)
def test_an_import_across_a_boundary_is_found(graph, importer, imported, is_allowed):
    importer, imported = f"trioruntime.{importer}", f"trioruntime.{imported}"
    changed = copy.deepcopy(graph)
    changed.add_import(importer=importer, imported=imported)
    faults = boundary_faults(changed, MAY_IMPORT, EXCEPTIONS)
    assert (f"{importer} may not import {imported}" not in faults) is is_allowed


def test_a_stale_exception_an_unlisted_package_and_a_backward_entry_are_found(graph):
    stale = EXCEPTIONS | {"sqs._queue": ("cli sns", "SNS once used it.")}
    assert "sns no longer imports sqs._queue" in boundary_faults(graph, MAY_IMPORT, stale)
    unlisted = {name: others for name, others in MAY_IMPORT.items() if name != "ecs"}
    assert "ecs is not in MAY_IMPORT" in boundary_faults(graph, unlisted, EXCEPTIONS)
    backward = MAY_IMPORT | {"aws": "sqs"}
    assert "aws must be listed after sqs" in boundary_faults(graph, backward, EXCEPTIONS)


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
