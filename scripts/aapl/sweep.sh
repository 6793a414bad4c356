#!/usr/bin/env bash
# Run base and novel classes over the 11 datasets and three seeds, or those of --datasets and --seeds.
# Usage: sweep.sh [FLAGS] [KEY VALUE ...], with DATA, OUTPUT and TRAINER from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt sweep --trainers "${TRAINER:-AAPL}" --protocol base2new "$@"
