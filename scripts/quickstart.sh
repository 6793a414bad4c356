#!/usr/bin/env bash
# Install into .venv, then compare zero-shot CLIP with ATPCoOp and ATPBlend on handwritten digits. It needs no dataset.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
set_up
atprompt sweep --datasets digits --trainers ZeroshotCLIP ATPCoOp ATPBlend --seeds 1 --backbone ViT-B/32 \
    --output "${OUTPUT:-output}/quickstart" "$@"
