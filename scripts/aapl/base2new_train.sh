#!/usr/bin/env bash
# Train on a dataset's base classes, and test on them.
# Usage: base2new_train.sh DATASET SEED [FLAGS] [KEY VALUE ...], with DATA, OUTPUT and TRAINER from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt protocol base2new_train --trainer "${TRAINER:-AAPL}" "$@"
