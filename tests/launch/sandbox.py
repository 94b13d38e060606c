"""Runs the launch scripts against the fakes of gcloud and Slurm in tests/fakes."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import ROOT, read_metrics

FAKES_DIRECTORY = ROOT / "tests" / "fakes"
TIMEOUT_SECONDS = 300  # Only a failing test reaches this.
ZONE = "us-central1-c"
SPECIAL_ARGUMENTS = [
    "train",
    "--gin.TASK_FEATURE_LENGTHS={'inputs': 512, \"targets\": 114}",
    "--gin.A=  two  spaces ",
    "--gin.B=$HOME $(touch ran) `touch ran` ; touch ran & !! \\ \\\\ \\n %j é",
    "--gin.C=one\ntwo\n",
    "--gin.D={'inputs': 512}",
    *("$HOME", "`touch ran`", "a\\", '"'),
    *("*", "~", "{a,b}", "{}", "", "--", "--help", "--dry-run"),
]
CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "NO_GCE_CHECK": "true"}


class LaunchSandbox:
    """A checkout, and a fake cloud or cluster that is all that its scripts can reach."""

    def __init__(self, directory):
        self.directory, self.checkout = directory, directory / "my checkout"
        self.processes = []
        self.copy_into_checkout("launch", "constraints.txt", "Makefile", "setup.cfg")
        self.copy_into_checkout(".gitignore", ".python-version")
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GIT_", "SBATCH_", "SLURM_"))
        } | {
            "PATH": f"{directory / 'bin'}:{os.environ['PATH']}",
            "FAKE_STATE_DIRECTORY": str(directory),
            "FAKE_PYTHON": str(directory / "bin" / "worker"),
        }
        self.run_command("git", "init")
        self.run_command("git", "add", ".python-version")  # tpu.sh skips untracked hidden files.
        (directory / "bin").mkdir()
        self._install_fake("gcloud", "gcloud.py")
        self._install_fake("worker", "worker.py")
        for name in ("sbatch", "srun", "scontrol", "scancel"):
            self._install_fake(name, "slurm.py", name)
        for name in ("sleep", "timeout"):
            (directory / "bin" / name).symlink_to(FAKES_DIRECTORY / "clock.sh")
        (directory / "image").mkdir()
        for name in ("hostname", "python3", "sudo"):
            (directory / "image" / name).symlink_to(FAKES_DIRECTORY / "image.sh")
        self.write_state("host count", 2)
        self.write_state("test_pid", os.getpid())

    def _install_fake(self, name, script, *args):
        path = self.directory / "bin" / name
        command = shlex.join([sys.executable, "-S", str(FAKES_DIRECTORY / script), *args])
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)
        # The real program may be installed, and must never be the one that PATH resolves to.
        assert shutil.which(name, path=self.environment["PATH"]) == str(path)

    def use_real_workers(self):
        """Also uses the real sleep and timeout."""
        for name in ("sleep", "timeout"):
            (self.directory / "bin" / name).unlink()
        self.copy_into_checkout("t5jax", "gin", "tasks")
        self.environment["FAKE_PYTHON"] = sys.executable

    def copy_into_checkout(self, *names):
        self.checkout.mkdir(exist_ok=True)
        for name in names:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, self.checkout / name, symlinks=True)
            else:
                shutil.copy(ROOT / name, self.checkout)

    def write_state(self, name, value):
        (self.directory / "temporary").write_text(json.dumps(value))
        (self.directory / "temporary").replace(self.directory / name)

    def read_state(self, name):
        path = self.directory / name
        return json.loads(path.read_text()) if path.exists() else None

    def update_state(self, name, **fields):
        self.write_state(name, {**self.read_state(name), **fields})

    def inject_faults(self, verb, *faults):
        """Makes the next calls of `verb` fail; see `handle_call` in fakes/shared_state.py."""
        self.write_state(f"faults for {verb}", faults)

    def get_remaining_faults(self):
        paths = self.directory.glob("faults for *")
        return [fault for path in paths if not path.suffix for fault in self.read_state(path.name)]

    def read_records(self, name):
        path = self.directory / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def get_calls(self, verb):
        return [call for call in self.read_records("calls") if call["verb"] == verb]

    def get_home(self, index):
        return self.directory / "homes" / str(index)

    def start_command(self, *command):
        # An ignored signal is inherited, and bash cannot trap it. nohup ignores SIGHUP, and a
        # shell's background job ignores SIGINT.
        process = subprocess.Popen(
            ["env", "--default-signal", *command],
            cwd=self.checkout,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def wait_for_exit(self, process, status=0):
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        assert process.returncode == status, output
        return output

    def read_line(self, stream):
        executor = ThreadPoolExecutor(1)
        line = executor.submit(stream.readline)
        executor.shutdown(wait=False)
        return line.result(TIMEOUT_SECONDS)

    def run_command(self, *command, status=0):
        return self.wait_for_exit(self.start_command(*command), status)

    def start_tpu(self, command, *args):
        return self.start_command("launch/tpu.sh", command, "pod", f"--zone={ZONE}", *args)

    def run_tpu(self, *args, status=0):
        return self.wait_for_exit(self.start_tpu(*args), status)

    def start_slurm(self, *args):
        python = self.environment["FAKE_PYTHON"]
        return self.start_command("launch/slurm.sh", f"--python={python}", "--nodes=2", *args)

    def run_slurm(self, *args, status=0):
        return self.wait_for_exit(self.start_slurm(*args), status)

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for_starts(self, count):
        self.wait_until(lambda: len(self.read_records("starts")) >= count)

    def wait_for_more_calls(self, verb, count):
        total = len(self.get_calls(verb)) + count
        self.wait_until(lambda: len(self.get_calls(verb)) >= total)

    def wait_for_pause(self, verb):
        self.wait_until(lambda: self.read_state(f"paused {verb}"))

    def resume_call(self, verb):
        self.write_state(f"paused {verb}", False)

    @contextlib.contextmanager
    def pause_call(self, verb):
        """Blocks the next call of `verb`, so that the block's changes are atomic to its caller."""
        self.inject_faults(verb, "pause")
        self.wait_for_pause(verb)
        yield
        self.resume_call(verb)

    def kill_workers(self):
        for start in self.read_records("starts")[-self.read_state("host count") :]:
            os.killpg(os.getpgid(start["pid"]), signal.SIGKILL)

    def assert_workers_received(self, arguments, port):
        starts = sorted(self.read_records("starts"), key=lambda start: start["index"])
        assert len(starts) == self.read_state("host count")
        for index, start in enumerate(starts):
            assert start["home"] == str(self.get_home(index))
            assert start["argv"] == [
                *("-m", "t5jax", *arguments),
                f"--coordinator_address=127.0.0.1:{port}",
                f"--process_count={len(starts)}",
                f"--process_index={index}",
            ]
        assert not list(self.directory.rglob("ran"))

    def get_verbs_without_timeout(self):
        return {call["verb"] for call in self.read_records("calls") if not call["timeout"]}

    def close(self):
        self.write_state("finish", True)
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                process.wait(TIMEOUT_SECONDS)
            process.stdout.close()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_trained(run_directory):
    assert [line["step"] for line in read_metrics(run_directory) if "loss" in line] == [1, 2, 4, 6]
    assert (run_directory / "checkpoint_6").is_dir()
