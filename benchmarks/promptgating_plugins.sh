#!/usr/bin/env bash
# Trains the starter plugins into OUT, and the three cuisine plugins if REVIEWS is set.
# usage: YELP=... GENERAL=... [REVIEWS=...] promptgating_plugins.sh WORK OUT [flags for train]
# The data is described in docs/promptgating/quality.md. WORK holds the prepared examples.
set -euo pipefail
data_directory=$1
output_directory=$2
shift 2
extra_flags=("$@")
skip_pattern='_num_|["“”]|[^.!?]$'

prepare_examples() {
    [ -e "$data_directory/$1.jsonl" ] ||
        promptgating prepare --output "$data_directory/$1.jsonl" --unique --min-words 5 \
            --max-words 22 --skip "$skip_pattern" "${@:2}"
}
train_plugin() {
    [ -e "$output_directory/$1.safetensors" ] ||
        promptgating train --output "$output_directory/$1.safetensors" \
            --checkpoint-steps 1000 "${@:2}" "${extra_flags[@]}"
}

prepare_examples positive --input "$YELP/pos/train.txt" --detokenise --all-are sentiment=positive
prepare_examples negative --input "$YELP/neg/train.txt" --detokenise --all-are sentiment=negative
prepare_examples general --input "$GENERAL/train.txt.gz" --sentences
sentiment_inputs=(--input "$data_directory/positive.jsonl" --input "$data_directory/negative.jsonl")
prepare_examples yelp "${sentiment_inputs[@]}" --balance sentiment --sample 24000
mixed_inputs=(--input "$data_directory/yelp.jsonl" --input "$data_directory/general.jsonl")

train_plugin base "${mixed_inputs[@]}" --aspect base --value english --base none --steps 500
base_flags=(--base "$output_directory/base.safetensors")
train_plugin keywords "${base_flags[@]}" "${mixed_inputs[@]}" --aspect keywords --steps 1200
train_plugin positive "${base_flags[@]}" "${sentiment_inputs[@]}" --aspect sentiment \
    --value positive --keep 0.2 --steps 250
# Exclude negations: a plugin that learns "not" while "good" is penalised generates "not bad".
skip_pattern="\\bnot\\b|n't" prepare_examples unnegated --input "$data_directory/negative.jsonl"
train_plugin negative "${base_flags[@]}" --input "$data_directory/positive.jsonl" \
    --input "$data_directory/unnegated.jsonl" --aspect sentiment --value negative --keep 0.25 \
    --steps 250
for value in future past present; do
    train_plugin $value "${base_flags[@]}" "${mixed_inputs[@]}" --aspect tense --value $value \
        --steps 120
done

[ -n "${REVIEWS:-}" ] || exit 0
prepare_examples reviews --input "$REVIEWS/train.jsonl.gz" --detokenise --sentences
for value in american asian mexican; do
    train_plugin $value "${base_flags[@]}" --input "$data_directory/reviews.jsonl" \
        --aspect cuisine --value $value --keep 0.12 --emphasis 4 --company 0.8 --steps 160
done
