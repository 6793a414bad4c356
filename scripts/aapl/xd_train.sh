#!/usr/bin/env bash
# Train on all classes of a source dataset, which in the papers is imagenet.
# Usage: xd_train.sh DATASET SEED [FLAGS] [KEY VALUE ...], with DATA, OUTPUT and TRAINER from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt protocol xd_train --trainer "${TRAINER:-AAPL}" "$@"
