import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.testing.test_plugin import SAMPLE

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def committed(folder):
    """Return the URL of a new repository that holds the checkout as it is now."""
    run("git", "init", "--bare", folder, cwd=CHECKOUT)
    git = ["git", f"--git-dir={folder}", f"--work-tree={CHECKOUT}"]
    run(*git, "add", ".", cwd=CHECKOUT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=CHECKOUT)
    return f"git+file://localhost{folder}"  # Older versions of pip insist on a host.


def test_the_wheel_says_that_it_is_typed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert "trioruntime/py.typed" in archive.namelist()


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_the_demo_and_the_sample_test_elsewhere(wheel, tmp_path, way):
    origin = wheel.as_uri() if way == "wheel" else committed(tmp_path / "repository")
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    elsewhere.mkdir()
    venv.create(environment, symlinks=True, with_pip=True)
    python, pins = environment / "bin" / "python", CHECKOUT / "constraints.txt"
    run(
        python,
        "-m",
        "pip",
        "install",
        "--constraint",
        pins,
        f"trioruntime[testing] @ {origin}",
        cwd=elsewhere,
    )

    source = run(python, "-c", "import trioruntime; print(trioruntime.__file__)", cwd=elsewhere)
    output = run(environment / "bin" / "trioruntime", "demo", cwd=elsewhere)

    assert Path(source.strip()).is_relative_to(environment)
    assert "2,000 sent, 2,000 acknowledged" in output
    (elsewhere / "test_sample.py").write_text(SAMPLE)
    assert "1 passed" in run(python, "-m", "pytest", cwd=elsewhere)
