#!/usr/bin/env bash
# On a GPU or TPU: the conformance suite, a short training run and the benchmark, in eight minutes
# at most. It needs jattn's dependencies and its test extra's, but jattn need not be installed.
# Results go to the folder $OUT, by default a new one. With --small, it rehearses on any device.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-$(mktemp -d)}
mkdir -p "$out"
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU

platform=$("$python" -c 'import jax; print(jax.default_backend())') || exit
train=(--config accelerator --set steps=200)
benchmark=(accelerator --json "$out/benchmark.json")
if [ "${1:-}" = --small ]; then
    train+=(steps=2 length=8 d_model=16 num_layers=1 batch_size=4 eval_size=4)
    benchmark+=(--small --rounds 1)
elif [ "$platform" = cpu ]; then
    echo "JAX finds no GPU or TPU. Install the cuda or tpu extra, or rehearse with --small." >&2
    exit 1
fi

# A stage that fails does not stop the next, so one run shows all that is wrong.
failed=()
stage() {
    local name=$1 seconds=$2
    shift 2
    timeout --kill-after 5 "$seconds" "$@" 2>&1 | tee "$out/$name.log" || failed+=("$name")
}

workers=$([ "$platform" = tpu ] && echo 0 || echo auto) # a TPU belongs to one process
JATTN_OPTIMIZE=1 stage tests 180 "$python" -m pytest -q -n "$workers" --maxprocesses 8 \
    tests/test_conformance.py tests/test_edge_cases.py tests/test_cudnn.py
stage train 80 "$python" -m train "${train[@]}" --workdir "$(mktemp -d "$out/run-XXXX")"
stage benchmark 190 "$python" -m benchmarks "${benchmark[@]}"

echo "Results are in $out. Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} -eq 0 ]
