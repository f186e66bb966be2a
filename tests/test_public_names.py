from typing import Required, TypedDict, Unpack

import pytest
from click.testing import CliRunner

from tests import public_api

PIN = "python -m tests.public_api"


@pytest.fixture(scope="module")
def api():
    return public_api.describe_api()


def test_nothing_that_is_pinned_has_broken(api):
    breaks = public_api.find_breaks(public_api.read_pinned(public_api.PINNED), api)
    assert not breaks, f"If these breaks are meant, run `{PIN} --allow-breaks`: {breaks}"


def test_everything_that_is_public_is_pinned(api):
    pinned = public_api.read_pinned(public_api.PINNED)
    new = [path for path, now in api.items() if pinned.get(path) != now]
    assert not new, f"If these are meant to be public, run `{PIN}` and commit: {new}"


def released(a, b=1, *, c=2): ...


def find_breaks(old, new):
    return list(public_api.compare_parameters(*map(public_api.describe_parameters, (old, new))))


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1, c=2, **options: None, []),
        (lambda a, b=5, *, c=None: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=1, **options: None, ["c is gone"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
        (lambda a, d=3, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b was positional_or_keyword and is keyword_only"]),
        (lambda a, b=1, *, c: None, ["c was optional and is required"]),
    ],
)
def test_only_a_signature_that_fails_old_calls_is_a_break(changed, breaks):
    assert find_breaks(released, changed) == breaks


class Options(TypedDict, total=False):
    c: int


class MoreOptions(Options, total=False):
    d: Required[int]


def test_the_keys_of_an_unpacked_typed_dict_are_keywords():
    def same(a, b=1, **options: Unpack[Options]): ...

    def extended(a, b=1, **options: "Unpack[MoreOptions]"): ...

    assert public_api.describe_parameters(same) == public_api.describe_parameters(released)
    assert find_breaks(released, extended) == ["d is new and required"]
    assert find_breaks(extended, same) == ["d is gone"]


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda: None, "f"),
        (lambda a, /, b=1, *, d, c=2: None, "f(a, /, b=, *, c=, d)"),
        (lambda a, *rest, c=2, **options: None, "f(a, *rest, c=, **options)"),
    ],
)
def test_a_line_reads_as_a_signature_without_defaults(function, line):
    parameters = public_api.describe_parameters(function)
    assert public_api.format_line("f", parameters) == line
    assert public_api.parse_line(line) == ("f", parameters)


def test_the_command_records_a_removal_only_when_told_to(tmp_path, api):
    file = tmp_path / "api.txt"
    file.write_text("trioruntime.App.vanish\n")

    refused = CliRunner().invoke(public_api.pin, ["--file", str(file)])
    assert refused.exit_code == 1
    assert "trioruntime.App.vanish is gone" in refused.output
    assert file.read_text() == "trioruntime.App.vanish\n"

    allowed = CliRunner().invoke(public_api.pin, ["--file", str(file), "--allow-breaks"])
    assert allowed.exit_code == 0
    assert "trioruntime.App.vanish is gone" in allowed.output
    assert public_api.read_pinned(file) == api


def test_the_command_adds_members_and_flags(tmp_path):
    file = tmp_path / "api.txt"
    file.write_text("trioruntime.App.serve(self)\n")
    assert CliRunner().invoke(public_api.pin, ["--file", str(file)]).exit_code == 0
    pinned = public_api.read_pinned(file)
    assert "trioruntime.Status.UP" in pinned
    assert ("--local", "keyword_only", True) in pinned["$ trioruntime run"]
