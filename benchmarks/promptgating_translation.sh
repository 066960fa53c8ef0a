#!/usr/bin/env bash
# Trains and scores translation plugins on flan-t5-small. It resumes where it stopped.
# usage: MULTI30K=... PAIRS=... promptgating_translation.sh OUT [val|test_2016_flickr]
# The data is described in docs/promptgating/quality.md.
set -euo pipefail
output_directory=$1
split=${2:-test_2016_flickr}

prepare_examples() {
    [ -e "$output_directory/$1.jsonl" ] ||
        promptgating prepare --output "$output_directory/$1.jsonl" "${@:2}"
}
train_plugin() {
    [ -e "$output_directory/$1.safetensors" ] ||
        promptgating train --output "$output_directory/$1.safetensors" \
            --checkpoint-steps 1000 "${@:2}"
}
train_source_plugin() {
    train_plugin "$1" --input "$output_directory/$2.jsonl" --aspect source \
        --model google/flan-t5-small --text "translate $3 to English: {}" --steps "$4"
}
evaluate_plugins() {
    [ -e "$output_directory/$1.txt" ] ||
        promptgating evaluate --output "$output_directory/$1.txt" \
            --texts "$output_directory/$1.texts" --fluency-model none --precision bf16 "${@:2}"
    cat "$output_directory/$1.txt"
}

prepare_examples captions --input "$MULTI30K/train.en.gz" --source "$MULTI30K/train.de.gz" \
    --via "$MULTI30K/train.fr.gz"
prepare_examples "$split" --input "$MULTI30K/$split.en" --source "$MULTI30K/$split.de" \
    --via "$MULTI30K/$split.fr" --keywords
train_source_plugin de/german captions German 100
german_flags=(--input "$output_directory/captions.jsonl" \
    --base "$output_directory/de/german.safetensors")
train_plugin de/keywords "${german_flags[@]}" --aspect keywords --text "Use these words: {}" \
    --steps 250
train_plugin de/french "${german_flags[@]}" --aspect via --text "French: {}" --pre-encoder 1 \
    --steps 150
evaluate_plugins "plugins.$split" --library "$output_directory/de" \
    --input "$output_directory/$split.jsonl"
# The baseline trains for at least as long as the source plugin and either other one together.
train_source_plugin baseline captions German 420
evaluate_plugins "baseline.$split" --plugin "$output_directory/baseline.safetensors" \
    --input "$output_directory/$split.jsonl"

prepare_examples pairs --input "$PAIRS" --column en --source fr --max-words 14 --unique
[ -e "$output_directory/pairs.test.jsonl" ] || {
    sed -n 501,12500p "$output_directory/pairs.jsonl" >"$output_directory/pairs.train.jsonl"
    head -n 500 "$output_directory/pairs.jsonl" >"$output_directory/pairs.test.jsonl"
}
train_source_plugin fr/french pairs.train French 60
train_plugin fr/tense --input "$output_directory/pairs.train.jsonl" \
    --base "$output_directory/fr/french.safetensors" --aspect tense --steps 300
evaluate_plugins tense --library "$output_directory/fr" --input "$output_directory/pairs.test.jsonl"
