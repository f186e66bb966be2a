import json
import tracemalloc

import pytest

from trioruntime.cli._jsonl import InputError, read_bodies

MIB = 2**20
BODIES = ['{"id": 1, "name": "Zoë \u2028 \x85 🚚"}', "[1, 2.50, 1e999]", '"text"', "null"]
CLEAN = "".join(f"{body}\n" for body in BODIES)


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


def refusal(path):
    with pytest.raises(InputError) as caught:
        list(read_bodies(path))
    assert "\n" not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param("\ufeff" + CLEAN, id="BOM"),
        pytest.param("".join(f"\ufeff{body}\n" for body in BODIES), id="files joined with BOMs"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param("\n" + CLEAN.replace("\n", "\n \t\n\n"), id="blank lines"),
        pytest.param(CLEAN.replace("\n", " \n\t"), id="padding"),
        pytest.param(CLEAN.rstrip(), id="no last newline"),
    ],
)
def test_how_a_file_was_saved_changes_nothing(save, text):
    assert list(read_bodies(save(text))) == BODIES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        pytest.param(b"hunter2", "not JSON", id="text"),
        pytest.param(b'{"hunter2": ', "not JSON", id="cut off"),
        pytest.param(b'{"hunter2": NaN}', "no NaN", id="NaN"),
        pytest.param(b'"hunter2" "more"', "not JSON", id="two values"),
        pytest.param(b'"hunter2\x00"', "not JSON", id="NUL"),
        pytest.param(b'"hunter2 caf\xe9"', "not UTF-8", id="Latin-1"),
        pytest.param('"hunter2\uffff"'.encode(), "U+FFFF", id="refused character"),
        pytest.param(b'"hunter2' + b"x" * MIB + b'"', "over 1 MiB", id="long"),
        pytest.param(f'"hunter2{"é" * (MIB // 2)}"'.encode(), "over 1 MiB", id="long in bytes"),
        pytest.param(b"[" * 500_000 + b'"hunter2"', "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number_and_never_quoted(save, line, cause):
    message = refusal(save(b"{}\r\n\r\n" + line + b"\r\n{}\r\n"))
    assert "in.jsonl, line 3: " in message
    assert cause in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(json.dumps({"id": 1}, indent=2), id="pretty object"),
        pytest.param(json.dumps([{"id": 1}], indent=2), id="pretty array"),
        pytest.param('[{"id": 1},\n {"id": 2}]', id="an item on each line"),
        pytest.param(json.dumps([{"id": 1}] * MIB), id="long array"),
    ],
)
def test_json_that_is_not_json_lines_is_told_how_to_become_it(save, text):
    message = refusal(save(text))
    for part in ("line 1: ", "one JSON value on each line", "jq -c .", "jq -c '.[]'"):
        assert part in message


def test_half_an_emoji_and_a_long_integer_are_json(save):
    lines = [json.dumps({"note": "ok \ud83d"}), "9" * 5000]
    assert list(read_bodies(save("\n".join(lines)))) == lines


def test_utf_16_is_refused_as_such(save):
    assert "line 1: it is not UTF-8" in refusal(save(CLEAN.encode("utf-16")))


def test_the_limit_is_exact_and_leaves_out_the_bom_and_line_end(save):
    longest = json.dumps("x" * (MIB - 2))
    assert list(read_bodies(save(f"\ufeff{longest}\r\n{longest}"))) == [longest, longest]
    assert "over 1 MiB" in refusal(save(json.dumps("x" * (MIB - 1)) + "\n"))


def test_an_endless_line_is_refused_without_being_read(tmp_path):
    path = tmp_path / "sparse.jsonl"
    with path.open("wb") as file:
        file.truncate(256 * MIB)
    tracemalloc.start()
    try:
        assert "line 1: it is over 1 MiB" in refusal(str(path))
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


def test_lines_are_given_before_the_rest_is_checked(save):
    bodies = read_bodies(save("1\nbad\n"))
    assert next(bodies) == "1"
    with pytest.raises(InputError, match="line 2"):
        next(bodies)


@pytest.mark.parametrize("text", ["", "\ufeff", "\r\n  \n"])
def test_an_empty_file_is_refused(save, text):
    assert "in.jsonl: it holds no messages" in refusal(save(text))


def test_a_path_that_is_no_file_is_refused(tmp_path):
    assert refusal(str(tmp_path / "gone.jsonl")).endswith("gone.jsonl: No such file or directory")
    assert refusal(str(tmp_path)) == f"{tmp_path}: Is a directory"
