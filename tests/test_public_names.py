import pytest

from tests import public_api

REFRESH = "python -m tests.public_api"


def test_nothing_that_is_pinned_has_broken():
    pinned = public_api.read_pinned(public_api.PINNED)
    breaks = public_api.find_breaks(pinned, public_api.describe_api())
    assert not breaks, f"Programs would break, so `{REFRESH}` will not pin this: {breaks}"


def test_everything_that_is_public_is_pinned():
    pinned = public_api.read_pinned(public_api.PINNED)
    new = [path for path, now in public_api.describe_api().items() if pinned.get(path) != now]
    assert not new, f"If these are meant to be public, run `{REFRESH}` and commit: {new}"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a=0, b=1.0, c=2, **options: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
        (lambda a, d=3, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b was positional_or_keyword and is keyword_only"]),
        (lambda a, b=5, *, c=2: None, ["the default of b was 1 and is 5"]),
        (lambda a, b=1, *, c: None, ["the default of c was 2 and is gone"]),
    ],
)
def test_only_a_signature_that_fails_old_calls_is_a_break(changed, breaks):
    old = {"f": public_api.describe_function(lambda a, b=1, *, c=2: None)}
    new = {"f": public_api.describe_function(changed)}
    assert public_api.find_breaks(old, new) == [f"f: {each}" for each in breaks]


def test_a_refresh_adds_names_and_drops_none(tmp_path):
    file = tmp_path / "api.txt"
    file.write_text("trioruntime.App.vanish\t{}\n")
    with pytest.raises(SystemExit, match=r"App\.vanish is gone"):
        public_api.refresh(file)
    assert "vanish" in file.read_text()
    file.write_text("")
    public_api.refresh(file)
    pinned = public_api.read_pinned(file)
    assert pinned["trioruntime.Status.UP"] == {"value": "UP"}
    assert pinned["trioruntime.App.serve"]["async"]
    assert pinned["$ trioruntime run --local"]["flag"]
