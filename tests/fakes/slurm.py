"""A fake of `sbatch`, `srun`, `scontrol` and `scancel`, selected by its first argument.

Unlike Slurm's, this `sbatch` runs the job before it returns, again each time that it is requeued.
A process group simulates the cgroup of the batch script, and of each task.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

from shared_state import (
    STATE_DIRECTORY,
    get_home,
    handle_call,
    parse_flags,
    read_state,
    write_state,
)

JOB_ID = "4242"
SHARED_FLAGS = "nodes= ntasks= ntasks-per-node= cpus-per-task= gpus-per-node= gres= time= "
MEMORY_FLAGS = {"mem": "NODE", "mem-per-cpu": "CPU", "mem-per-gpu": "GPU"}
SOCKET_TIMEOUT = "error: Socket timed out on send/recv operation"


def send_signal(pids, signal_number, kill=os.killpg):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal_number)


def run_job(flags, arguments):
    script = shutil.copy(arguments[0], STATE_DIRECTORY / "slurm_script")
    node_count = flags.get("nodes", "1")
    environment = {
        **os.environ,
        **{f"SLURM_MEM_PER_{unit}": "1" for flag, unit in MEMORY_FLAGS.items() if flag in flags},
        "SLURM_JOB_ID": JOB_ID,
        "SLURM_JOB_NUM_NODES": node_count,
        "SLURM_JOB_NODELIST": f"127.0.0.[1-{node_count}]",
    }
    if "cpus-per-task" in flags:
        environment["SLURM_CPUS_PER_TASK"] = flags["cpus-per-task"]
    # The batch script records its own pid, so that it is known before any task starts.
    command = [
        "sh",
        "-c",
        'echo $$ >"$0" && exec "$@"',
        STATE_DIRECTORY / "batch",
        script,
        *arguments[1:],
    ]
    requeue_count = 0
    while True:
        write_state("job state", "RUNNING Reason=None")
        with open(f"slurm-{JOB_ID}.out", "a" if flags.get("open-mode") == "append" else "w") as log:
            batch = subprocess.run(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        write_state("job status", batch.returncode)
        send_signal(read_state("tasks", []), signal.SIGKILL)
        if not read_state("job state").startswith("PENDING") or read_state("finish"):
            break
        requeue_count += 1
        environment["SLURM_RESTART_COUNT"] = str(requeue_count)
    print(f"Submitted batch job {JOB_ID}")


def run_sbatch(arguments):
    known_flags = (
        "job-name= partition= account= exclusive oversubscribe requeue open-mode= signal= "
    )
    flags = parse_flags(arguments, SHARED_FLAGS + known_flags + "= ".join(MEMORY_FLAGS) + "=")
    if len(MEMORY_FLAGS.keys() & flags) > 1:
        sys.exit("sbatch: fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
    if {"exclusive", "oversubscribe"} <= flags.keys():
        sys.exit("sbatch: fatal: --exclusive and --oversubscribe options are mutually exclusive")
    handle_call("sbatch", flags, lambda: run_job(flags, arguments), SOCKET_TIMEOUT)


def forward_output(index, task):
    for line in task.stdout:
        os.write(sys.stdout.fileno(), b"%d: %s" % (index, line))


def run_step(task_count, arguments):
    """Exits with the tasks' highest status, or with 1 after an out-of-memory kill."""

    def abort_step(*_):
        if read_state("job state").startswith("RUNNING"):
            send_signal(read_state("tasks"), signal.SIGKILL)

    write_state("out of memory", False)
    tasks = [
        subprocess.Popen(
            arguments,
            env={**os.environ, "SLURM_PROCID": str(index), "HOME": str(get_home(index))},
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        for index in range(task_count)
    ]
    signal.signal(signal.SIGTERM, abort_step)
    write_state("tasks", [task.pid for task in tasks])
    for index, task in enumerate(tasks):
        threading.Thread(target=forward_output, args=(index, task)).start()
    statuses = [task.wait() for task in tasks]
    write_state("tasks", [])
    highest_status = max(status if status >= 0 else 128 - status for status in statuses)
    sys.exit(1 if read_state("out of memory") else highest_status)


def run_srun(arguments):
    flags = parse_flags(arguments, SHARED_FLAGS + "cpu-bind= label kill-on-bad-exit= wait=")
    if sum(f"SLURM_MEM_PER_{unit}" in os.environ for unit in MEMORY_FLAGS.values()) > 1:
        sys.exit("srun: fatal: SLURM_MEM_PER_CPU, _GPU, and _NODE are mutually exclusive.")
    error_message = "srun: error: Application launch failed"
    handle_call("srun", flags, lambda: run_step(int(flags["ntasks"]), arguments), error_message)


def print_hostnames(host_list):
    prefix, host_count = host_list.removesuffix("]").split("[1-")
    print("\n".join(f"{prefix}{index + 1}" for index in range(int(host_count))))


def print_job():
    print(f"JobId={JOB_ID} JobName=t5jax\n   JobState={read_state('job state')} Dependency=(null)")
    print(f"   RunTime=00:00:01 TimeLimit={read_state('time limit', '1-00:00:00')} TimeMin=N/A")


def requeue_job(options):
    """Without the option Incomplete, this also requeues a job that was cancelled."""
    state = read_state("job state")
    if options == ["Incomplete"] and not state.startswith("RUNNING"):
        return
    if state.startswith("PENDING"):
        sys.exit("Job is pending execution")
    write_state("job state", "PENDING Reason=BeginTime")
    send_signal([read_state("batch")], signal.SIGTERM, os.kill)
    send_signal(read_state("tasks", []), signal.SIGKILL)


def run_scontrol(arguments):
    match arguments:
        case ["show", "hostnames", host_list]:
            handle_call("show hostnames", {}, lambda: print_hostnames(host_list), SOCKET_TIMEOUT)
        case ["show", "job", job_id] if job_id == JOB_ID:
            handle_call("show job", {}, print_job, SOCKET_TIMEOUT)
        case ["requeue", *options, job_id] if job_id == JOB_ID and options in ([], ["Incomplete"]):
            handle_call("requeue", {}, lambda: requeue_job(options), SOCKET_TIMEOUT)
        case _:
            sys.exit(f"invalid keyword: {arguments}")


def signal_job(flags):
    """A signal reaches only the tasks that exist."""
    if "signal" not in flags:
        write_state("job state", "COMPLETING Reason=None")
        send_signal([*read_state("tasks", []), read_state("batch")], signal.SIGTERM)
    elif "batch" in flags:
        send_signal([read_state("batch")], signal.Signals[f"SIG{flags['signal']}"], os.kill)
    else:
        send_signal(read_state("tasks", []), signal.Signals[f"SIG{flags['signal']}"])


def run_scancel(arguments):
    flags = parse_flags(arguments, "signal= batch")
    assert arguments == [JOB_ID]
    handle_call("scancel", flags, lambda: signal_job(flags), SOCKET_TIMEOUT)


COMMANDS = {
    "sbatch": run_sbatch,
    "srun": run_srun,
    "scontrol": run_scontrol,
    "scancel": run_scancel,
}
COMMANDS[sys.argv[1]](sys.argv[2:])
