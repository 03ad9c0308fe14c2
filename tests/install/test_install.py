"""jattn as its users get it: in an environment of its own, from what `make wheel` built."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import jax
import pytest

from jattn._backends.native import library

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
UV = ROOT / ".venv-tools/bin/uv"
(WHEEL,), (SDIST,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
BRIEFLY = ("--set", "steps=2", "num_layers=1", "eval_size=8")


def run(*command, cwd, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JATTN_", "PYTHON", "MAKE", "WHEEL"))
    }
    env = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join(done.stdout.split())


def install(requirement, folder, **variables):
    """Returns the new environment's `bin` folder."""
    run(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    run(UV, "pip", "install", "--python", "env", requirement, cwd=folder, **variables)
    return folder / "env/bin"


def tracked(*folders):
    return run("git", "ls-files", *folders, cwd=ROOT).split()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(WHEEL, tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def clone(tmp_path):
    """As `git clone` leaves it, but with the edits that are not yet committed."""
    for name in tracked():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


def test_the_wheel_is_whole_and_names_no_folder_of_its_builder(tmp_path):
    assert "-py3-none-manylinux" in WHEEL.name
    with zipfile.ZipFile(WHEEL) as wheel:
        wanted = {name for name in tracked("jattn", "train") if Path(name).name[0] != "."}
        assert wanted - set(wheel.namelist()) == set()
        kernel = wheel.extract("jattn/_backends/native/libjattn.so", tmp_path)
    dynamic = run("readelf", "--dynamic", kernel, cwd=tmp_path)
    assert "NEEDED" in dynamic and "RUNPATH" not in dynamic and "RPATH" not in dynamic


def test_the_sdist_has_no_tests_without_their_helpers():
    with tarfile.open(SDIST) as sdist:
        folders = {Path(name).parts[1] for name in sdist.getnames() if "/" in name}
    assert "jattn" in folders and "tests" not in folders


def test_the_wheel_works_in_any_folder(installed, tmp_path):
    python = installed / "python"
    run(python, HERE / "check_backend.py", "native", cwd=tmp_path)
    run(python, "-c", "import train.minimal", cwd=tmp_path)  # tests/slow trains it
    assert "native" in run(python, "-m", "jattn", "--no-speed", cwd=tmp_path)


def test_a_clone_that_hides_the_install_trains_on_the_installed_kernel(installed, clone):
    assert "native attention" in run(installed / "python", "-m", "train", *BRIEFLY, cwd=clone)
    assert list(clone.glob("jattn/__pycache__")), "it was the clone's jattn that ran"


def test_a_users_own_train_folder_is_not_hidden(installed, tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/run.py").write_text("from train import config; print(config.OWNER)")
    (tmp_path / "train/config.py").write_text("OWNER = 'the user'")
    assert run(installed / "python", "-m", "train.run", cwd=tmp_path) == "the user"
    assert "--workdir" in run(installed / "python", "-m", "train", "--help", cwd=tmp_path)


def test_jattn_train_runs_beside_a_users_train_py(installed, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('the wrong train')")
    command = installed / "jattn-train", "--config", "sort", *BRIEFLY
    assert "native attention" in run(*command, cwd=tmp_path, PYTHONPATH=tmp_path)


def test_auto_does_without_a_kernel_that_xla_refuses(installed, tmp_path):
    flags = "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", f"-DJATTN_STAMP={library._stamp()}"
    run("c++", *flags, HERE / "refused_kernel.cc", "-o", "old.so", cwd=tmp_path)
    command = installed / "python", HERE / "check_backend.py", "tiled"
    plan = run(*command, cwd=tmp_path, JATTN_LIBRARY="old.so")
    assert "API version (0.0)" in plan and "rebuild" in plan and "--no-build-isolation" in plan


def test_without_a_compiler_it_installs_and_says_what_is_missing(clone, tmp_path):
    python = install(clone, tmp_path, CC="false", CXX="false") / "python"
    assert "g++ or clang++" in run(python, HERE / "check_backend.py", "tiled", cwd=tmp_path)


def test_the_first_make_train_says_what_takes_so_long(clone):
    steps = run("make", "--dry-run", "train", cwd=clone)
    assert "compiling its C++ kernel" in steps[: steps.index("--editable")]
    assert "minutes" in steps[: steps.index("--editable")]
