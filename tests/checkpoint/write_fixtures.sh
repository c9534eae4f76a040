#!/bin/sh
# Writes the runs of a format that is not released yet. From the project's root:
#   tests/checkpoint/write_fixtures.sh tests/fixtures/format-4
set -eu
folder=$1 python=${PYTHON:-.venv/bin/python} scripts=tests/checkpoint
mkdir "$folder"  # fails if it exists, as a released fixture must never change
export PYTHONPATH=.:tests
"$python" $scripts/test_formats.py "$folder/alone"
"$python" $scripts/test_frozen_fixture.py "$folder/frozen"
"$python" $scripts/test_carried_fixture.py "$folder/carried"
on_ranks() {
    "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node "$@"
}
on_ranks 2 $scripts/test_formats.py "$folder/sharded"
on_ranks 4 $scripts/test_mesh_fixture.py "$folder/mesh"
find "$folder" -name .lock -delete
