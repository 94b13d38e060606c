"""A fake of `python -m t5jax`: records its arguments, and exits as the test has planned.

The plan has a row for each attempt, with an outcome for each worker:
an exit status; "runs", until SIGTERM or the state `finish`; "hangs", which ignores SIGTERM;
"killed", as by the out-of-memory killer; or "group killed", which also kills its parent.
"""

import os
import signal
import sys
import time

from shared_state import append_record, read_state, wait_until, write_state


def save_and_exit(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.1)  # A launcher that does not wait for the save should lose it.
    append_record("saves", index)
    sys.exit(143)


def have_all_workers_started():
    return all(read_state(f"attempts of {peer}", 0) > attempt for peer in range(len(outcomes)))


index = int(sys.argv[-1].removeprefix("--process_index="))
attempt = read_state(f"attempts of {index}", 0)
outcomes = read_state("plan")[attempt]
outcome = outcomes[index]
signal.signal(signal.SIGTERM, signal.SIG_IGN if outcome == "hangs" else save_and_exit)
write_state(f"attempts of {index}", attempt + 1)
print(f"attempt {attempt} of worker {index}")
append_record(
    "starts",
    {
        "index": index,
        "pid": os.getpid(),
        "argv": sys.argv[1:],
        "home": os.environ["HOME"],
        "directory": os.getcwd(),
        "note": os.environ.get("NOTE"),
        "cpus": os.environ.get("SRUN_CPUS_PER_TASK"),
    },
)

wait_until(have_all_workers_started)  # As jax.distributed.initialize does.
if outcome in ("killed", "group killed"):
    write_state("out of memory", True)
    os.kill(os.getpid() if outcome == "killed" else 0, signal.SIGKILL)
if outcome in ("runs", "hangs"):
    wait_until(lambda: False)
    print(f"worker {index} is done")
    outcome = 0
sys.exit(outcome)
