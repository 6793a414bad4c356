#!/usr/bin/env bash
# Test the model of xd_train.sh on all classes of a target dataset.
# Usage: xd_test.sh DATASET SEED [FLAGS] [KEY VALUE ...], with DATA, OUTPUT and TRAINER from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt protocol xd_test --trainer "${TRAINER:-AAPL}" "$@"
