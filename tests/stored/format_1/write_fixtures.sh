#!/bin/sh
# Writes the JSON files in this directory. Run it here, with opconform at commit ac6b9c2:
# files that a later version writes do not test compatibility.
set -eu
python=${PYTHON:-python}
rules="--rule schema.parse-agrees --rule dispatch.lifecycle-agrees
    --rule dispatch.fallbacks --rule dispatch.near-miss-is-missing --rule tensor.same-rank
    --rule opset.newest-not-above-request --rule allowlist.contains"
run="$python -m opconform run faulty_adapter:FaultyAdapter $rules -j 1"
ops="$python -m opconform ops faulty_operators -j 1"
rm -f ./*.json ./*.jsonl

$run --cases 200 --json rules_report.json || [ $? = 1 ]
$run --cases 12 --baseline rules_baseline.json --update-baseline
$ops --cases 10 --json operators_report.json || [ $? = 1 ]
$ops --cases 2 --baseline operators_baseline.json --update-baseline
$python -m opconform ops ../../operator_corpus/unchecked_ops.py --op add --op pool \
    --op scale_columns --cases 12 -j 1 --baseline unchecked_baseline.json --update-baseline
$python -m opconform export vectors.jsonl $rules --seed 7 --cases 4
$python record_calls.py recording.json

# An operator's reproducer adds the absolute path of its module's directory to sys.path.
sed -i "s|$PWD|.|g" operators_report.json
