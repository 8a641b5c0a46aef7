#!/usr/bin/env bash
# From a pretrained model and a folder of documents to generated text with its sources:
#
#   examples/retrofit.sh HuggingFaceTB/SmolLM2-135M my-documents runs/retrofit "A prompt"
#
# Further arguments are overrides, such as trainer.max_steps=500. Run it again to resume, or to
# try another prompt.
set -euo pipefail

if (($# < 4)); then
  echo "usage: $0 MODEL DOCUMENTS OUT PROMPT [OVERRIDE...]" >&2
  exit 2
fi
model=$1 documents=$2 out=$3 prompt=$4

retro prepare "$documents" --out "$out/db" --tokenizer "$model"
retro retrofit "$model" --db "$out/db" --out "$out/run" "${@:5}"
retro generate "$out/run" --db "$out/db" --prompt="$prompt" --align --temperature 0
