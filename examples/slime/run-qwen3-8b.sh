#!/usr/bin/env bash
# Qwen3-8B with a live EAGLE3 draft, as a few changes to slime's own Qwen3-4B script.
#
#   examples/slime/run-qwen3-8b.sh SLIME_DIR colocated|disaggregated|tools [CONFIG]
#
# Writes SLIME_DIR/scripts/run-qwen3-8B-specroll.sh and shows the changes. Run that from SLIME_DIR.
set -euo pipefail

usage="usage: $0 SLIME_DIR colocated|disaggregated|tools [CONFIG]"
stock="${1:?$usage}/scripts/run-qwen3-4B.sh"
config="$(dirname "$0")/../../configs/slime-qwen3-8b.yaml"
edits=(-e '/^\s*#/! s/\([Qq]wen3\)-4B/\1-8B/')

case "${2:?$usage}" in
colocated) ;;
disaggregated)
    edits+=(-e 's|--colocate|--rollout-num-gpus $((NUM_GPUS / 2))|')
    edits+=(-e 's|\(--actor-num-gpus-per-node\) ${NUM_GPUS}|\1 $((NUM_GPUS / 2))|')
    ;;
tools) config="${config%.yaml}-tools.yaml" ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

# The script's shell reads the path once, and that of the Ray job a second time.
config=$(realpath "${3:-$config}")
if [[ $config == *[^[:alnum:]/._+-]* ]]; then
    echo "Move $config to a path without spaces or other special characters." >&2 && exit 2
fi
script="$(dirname "$stock")/run-qwen3-8B-specroll.sh"
sed "${edits[@]}" -e "s|-- python3 train.py|-- specroll slime-run $config &|" "$stock" >"$script"
if ! grep -q slime-run "$script"; then
    echo "$stock does not submit train.py. Put specroll slime-run before that call." >&2 && exit 1
fi
diff "$stock" "$script" || true
echo "Wrote $script"
