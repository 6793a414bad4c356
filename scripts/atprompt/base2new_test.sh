#!/usr/bin/env bash
# Test the model of base2new_train.sh on the novel classes.
# Usage: base2new_test.sh DATASET SEED [FLAGS] [KEY VALUE ...], with DATA, OUTPUT and TRAINER from the environment
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
atprompt protocol base2new_test --trainer "${TRAINER:-ATPCoOp}" "$@"
