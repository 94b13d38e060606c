#!/usr/bin/env bash
# A fake of the programs on a TPU worker, selected by the name that it is invoked under, so that the
# real Makefile runs without downloads. python3 is the image's own, which is too old for t5jax.
set -eu

case "${0##*/} $*" in
  "hostname -I") echo "$FAKE_ADDRESS 127.0.1.1 " ;;
  "python3 -m pip --version") test -e "$HOME/pip" ;; # Ubuntu 24.04 may come without pip.
  "sudo apt-get update") ;;
  "sudo apt-get install "*" python3-pip") touch "$HOME/pip" ;;
  "python3 -m pip install "*" uv>="*) test -e "$HOME/pip" ;;
  "python3 -m uv python install 3.14") ln -sf "$0" "$HOME/python3.14" ;;
  "python3 -m uv python find "*" 3.14") ls "$HOME/python3.14" ;;
  "python3.14 -m venv "*) mkdir -p "$3/bin" && ln -s "$0" "$3/bin/python" ;;
  "python3.14 -c "* | "python -c "*) ;; # The Makefile's version check.
  "python -m pip install "*) ;;
  "python -m uv pip install "*) echo "$*" >>"$HOME/installs" ;;
  "python -m t5jax "*) exec "$FAKE_PYTHON" "$@" ;;
  *)
    echo "unexpected: $0 $*" >&2
    exit 1
    ;;
esac
