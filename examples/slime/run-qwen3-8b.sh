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
tools)
    config="${config%.yaml}-tools.yaml"
    edits+=(-e '/--apply-chat-template$/d') # specroll applies it, with the tools
    ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

flags=$(specroll slime-args "${3:-$config}" | paste -sd ' ')
script="$(dirname "$stock")/run-qwen3-8B-specroll.sh"
sed "${edits[@]}" -e "/^SGLANG_ARGS=(/a\\   $flags" "$stock" >"$script"
if ! grep -q specroll.slime "$script"; then
    echo "$stock has no SGLANG_ARGS. Add these flags to train.py yourself: $flags" >&2 && exit 1
fi
diff "$stock" "$script" || true
echo "Wrote $script"
