#!/usr/bin/env bash
# Checks and times jattn on a GPU or TPU: benchmarks/hardware.sh [--small] [STAGE...]
# The stages, by default all of them, most important first. Each ends within eight minutes.
#   check     python -m jattn
#   train     a short training run
#   race      no mask, causal and windows, beside cuDNN, PyTorch and Flax
#   variants  packed documents, a cap and ALiBi, beside tiled and FlexAttention; then decoding
#   sweep     the Mosaic kernels' block sizes
#   tests     the backends' tests, which need the test extra
# jattn's dependencies must be installed, but jattn need not be. Logs and JSON go to the folder
# $OUT, by default a new one, as they come. With --small, it rehearses on any device.
set -uo pipefail
out=$(realpath -m -- "${OUT:-$(mktemp -d)}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU

all=(check train race variants sweep tests)
stages=() small=
for word in "$@"; do
    case $word in
    --small) small=yes ;;
    check | train | race | variants | sweep | tests) stages+=("$word") ;;
    *)
        echo "No stage '$word'. Usage: $0 [--small] [STAGE...], with stages ${all[*]}." >&2
        exit 2
        ;;
    esac
done
[ ${#stages[@]} -gt 0 ] || stages=("${all[@]}")

platform=$("$python" -c 'import jax; print(jax.default_backend())') || exit
if [ "$platform" = cpu ] && [ -z "$small" ]; then
    echo "JAX finds no GPU or TPU. Install the cuda or tpu extra, or rehearse with --small." >&2
    exit 1
fi
mkdir -p "$out" || exit
scratch=$(mktemp -d) # for the run's checkpoints, which are no result
trap 'rm -rf "$scratch"' EXIT
ulimit -c 0

# On SIGABRT, Python prints where each thread stands.
run() {
    timeout --signal ABRT --kill-after 10 "${STAGE_SECONDS:-460}" "$python" -m "$@" 2>&1 |
        tee "$out/$stage.log"
}

benchmark() {
    run benchmarks "$@" --json "$out/$stage.json" ${small:+--small --rounds 1}
}

# A stage that fails does not stop the next, so one run shows all that is wrong.
failed=()
for stage in "${stages[@]}"; do
    echo "== $stage"
    case $stage in
    check) run jattn --json "$out/check.json" ${small:+--no-speed} ;;
    train)
        run train --config accelerator --workdir "$scratch/run" --set steps=200 \
            ${small:+steps=2 length=8 d_model=16 num_layers=1 batch_size=4 eval_size=4}
        ;;
    race) benchmark accelerator ;;
    variants) benchmark variants bandwidth ;;
    sweep) benchmark sweep ;;
    tests)
        workers=$([ "$platform" = gpu ] && echo auto || echo 0) # a TPU belongs to one process
        JATTN_OPTIMIZE=1 run pytest -q -n "$workers" --maxprocesses 8 ${small:+--collect-only} \
            tests/backends/test_{cudnn,splash,conformance,edge_cases}.py
        ;;
    esac || failed+=("$stage")
done

echo "Results are in $out. Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} -eq 0 ]
