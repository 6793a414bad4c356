#!/usr/bin/env bash
# Search a dataset's attribute bases for their best combination.
# Usage: search.sh DATASET SEED [FLAGS] [KEY VALUE ...], with DATA and OUTPUT from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt search "${1:?Give a dataset}" --seeds "${2:?Give a seed}" --output "${OUTPUT:-output}" "${@:3}"
