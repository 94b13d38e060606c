#!/bin/sh
# A fake of sleep and timeout, selected by the name that it is invoked under, so that no test
# depends on elapsed time. A fake with an injected hang exits with 124 if it has a timeout.
if [ "${0##*/}" = sleep ]; then exec /bin/sleep 0.005; fi
while [ "$1" != "${1#--}" ]; do shift; done
export FAKE_TIMEOUT="$1"
shift
exec "$@"
