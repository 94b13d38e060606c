"""How the Makefile creates, reuses and rebuilds environments. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

# The first step of `make install` and `make peers`, without the installation.
CREATE_RULE = "create: ; $(call create_environment,$(VENV))"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "my checkout"
    directory.mkdir()
    shutil.copy(ROOT / "Makefile", directory)
    (directory / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    return directory


@pytest.fixture
def run_make(checkout, tmp_path):
    """Runs make with this interpreter first on PATH, under a versioned name, and a mock python3."""
    bin_directory = tmp_path / "bin"
    write_script(
        bin_directory / "python{}.{}".format(*sys.version_info),
        f'[ "$2" = venv ] && set -- "$@" --without-pip\nexec "{sys.executable}" "$@"',
    )
    write_script(bin_directory / "python3", 'echo "host $*"')

    def get_make_output(*args, status=0):
        result = subprocess.run(
            ["make", "--silent", f"--eval={CREATE_RULE}", *args],
            cwd=checkout,
            env={"PATH": f"{bin_directory}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return get_make_output


def create_outdated_environment(directory):
    """Its interpreter fails the version check."""
    write_script(directory / "bin" / "python", "exit 1")
    (directory / "pyvenv.cfg").write_text("version = 3.11.7\n")
    (directory / "marker").touch()


def test_an_environment_is_created_once_and_then_reused(run_make, checkout):
    run_make("create")
    (checkout / ".venv" / "marker").touch()
    run_make("create")
    assert (checkout / ".venv" / "marker").exists()


@pytest.mark.parametrize("is_symlink", [False, True])
def test_an_environment_of_another_version_is_rebuilt(run_make, checkout, tmp_path, is_symlink):
    directory = tmp_path / "target" if is_symlink else checkout / ".venv"
    create_outdated_environment(directory)
    if is_symlink:
        (checkout / ".venv").symlink_to(directory)
    assert "Rebuilding .venv" in run_make("create")
    assert not (directory / "marker").exists()
    assert subprocess.check_output([directory / "bin" / "python", "-V"], text=True).split() == [
        "Python",
        sys.version.split()[0],
    ]


def test_nothing_is_deleted_without_a_replacement_interpreter(run_make, checkout):
    create_outdated_environment(checkout / ".venv")
    (checkout / ".python-version").write_text("3.99\n")
    output = run_make("create", f"PYTHON={sys.executable}", status=2)
    assert "needs Python 3.99" in output
    assert (checkout / ".venv" / "marker").exists()


def test_a_directory_without_pyvenv_cfg_is_not_cleared(run_make, checkout):
    create_outdated_environment(checkout / "data")
    (checkout / "data" / "pyvenv.cfg").unlink()
    assert "Choose another directory" in run_make("create", "VENV=data", status=2)
    assert (checkout / "data" / "marker").exists()


def test_an_environment_that_contains_the_checkout_is_not_cleared(run_make, checkout):
    create_outdated_environment(checkout)
    assert "Choose another directory" in run_make("create", "VENV=.", status=2)
    assert (checkout / "Makefile").exists()


def test_bench_gpu_selects_an_interpreter_and_installs_nothing(run_make, checkout, tmp_path):
    def run_benchmark(*args):
        return run_make("bench-gpu", "ARGS=--quick", *args).strip()

    assert run_benchmark() == "host -m benchmarks.gpu --quick"
    assert not (checkout / ".venv").exists()
    write_script(checkout / ".venv" / "bin" / "python", 'echo "venv $*"')
    assert run_benchmark().startswith("host "), "t5jax is not installed in .venv"
    (checkout / ".venv" / "bin" / "t5jax").touch()
    assert run_benchmark().startswith("venv ")
    override = write_script(tmp_path / "override", 'echo "override $*"')
    assert run_benchmark(f"PYTHON={override}").startswith("override ")
