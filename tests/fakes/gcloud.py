"""A fake of `gcloud compute`: parses the command, and calls the fake API that serves it."""

import sys

import cloud_tpu
import compute_engine
from shared_state import handle_call, parse_flags

COMMANDS = {**cloud_tpu.COMMANDS, **compute_engine.COMMANDS}

assert sys.argv[1] == "compute", sys.argv
arguments = [word for word in sys.argv[2:] if not word.startswith("-")]
command = next(name for name in COMMANDS if arguments[: len(name.split())] == name.split())
function, known_flags = COMMANDS[command]
options = [word for word in sys.argv[2:] if word.startswith("-")]
flags = parse_flags(options, f"project= quiet format= {known_flags}")
handle_call(
    command,
    flags,
    lambda: function(flags, *arguments[len(command.split()) :]),
    f"ERROR: (gcloud.compute.{command.replace(' ', '.')}) UNAVAILABLE: try again",
)
