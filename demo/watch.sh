#!/bin/sh
# Starts the demo, attaches dltop to it, and ends the demo when dltop quits.
# Usage: watch.sh FOLDER_WITH_PYTHON_AND_DLTOP [train.py's options]
bin=$1 here=$(dirname "$0")
shift
: > "$here/train.log"
setsid "$bin/python" "$here/train.py" "$@" > "$here/train.log" 2>&1 &
job=$!
# Asked first, so that `dltop report` shows a run that finished.
trap '{ kill $job && timeout 8 tail -s 0.1 -f /dev/null --pid=$job; kill -KILL -$job; } 2> /dev/null' EXIT
trap 'exit 130' INT TERM HUP
echo "Starting the demo; its output goes to $here/train.log"
until grep -q "^Training on" "$here/train.log"; do
    kill -0 $job 2> /dev/null || { cat "$here/train.log" >&2; exit 1; }
    sleep 0.2
done
"$bin/dltop" --pid $job
