"""The worker side of `benchmarks.gpu`: JSON lines on stdout, and a start signal on stdin.

It imports only the standard library, since the peers' environment has no t5jax.
"""

import json
import statistics
import sys
import time

MESSAGE_PREFIX = "benchmark-message "


def send_message(**fields):
    print(f"\n{MESSAGE_PREFIX}{json.dumps(fields)}", flush=True)


def wait_for_start():
    """Reports that compilation is done, and blocks until this process has the GPU to itself."""
    send_message(ready=True)
    if not sys.stdin.readline():
        sys.exit("stdin was closed before the start signal.")


def time_decoding(decode, repeat_count):
    """`decode` returns its output token count. Its first call here is a warmup."""
    token_count, seconds = decode(), []
    for _ in range(repeat_count):
        start = time.perf_counter()
        decode()
        seconds.append(time.perf_counter() - start)
    return {"token_count": token_count, "seconds": statistics.median(seconds)}
