#!/usr/bin/env bash
# Installs the wheel and the git URL of HEAD, each with pip into a new environment, and trains a
# tiny model with each from outside the checkout. Run it through `make test-install`.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

.venv/bin/python - "$work" <<'PYTHON'
import sys
from pathlib import Path

from tests.support.runs import write_config
from tests.support.tiny import Tiny

work = Path(sys.argv[1])
write_config(work, Tiny.build(work, "qwen3", tied=False))
PYTHON

cd "$work"
for source in "$checkout"/dist/specroll-*.whl "git+file://$checkout"; do
    "$checkout/.venv/bin/python" -m venv --clear env
    env/bin/pip install --quiet "$source"
    env/bin/pip list 2>/dev/null | grep -E '^(sglang|torch) '
    env/bin/specroll train --dry-run >/dev/null
    env/bin/specroll train config.yaml --set wandb.mode=offline
done
