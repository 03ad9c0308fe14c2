#!/usr/bin/env bash
# Checks and times jattn on a GPU or TPU: benchmarks/hardware.sh [--small] [STAGE...]
# The stages, by default all of them, most important first. Each ends within eight minutes.
#   first     auto beside cuDNN and Flax, a short training run, and each backend's values
#   check     python -m jattn: values, speed, and the backend= to use
#   train     a longer training run
#   race      no mask, causal and windows, beside cuDNN, PyTorch and Flax
#   variants  packed documents, a cap and ALiBi, beside tiled and FlexAttention
#   decode    decoding through a KVCache
#   linear    linear attention in chunks beside its loop over tokens, and one token
#   sweep     the Mosaic kernels' block sizes
#   tests     the backends' tests, which need the test extra
# jattn's dependencies must be installed, but jattn need not be. Logs and JSON go to the folder
# $OUT, by default a new one, as they come. With --small, it rehearses on any device.
set -uo pipefail
out=$(realpath -m -- "${OUT:-$(mktemp -d)}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
limit=${STAGE_SECONDS:-440} # the rest of the eight minutes is for starting, and for killing a hang
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU

all=(first check train race variants decode linear sweep tests)
stages=() small=
for word in "$@"; do
    case $word in
    --small) small=yes ;;
    first | check | train | race | variants | decode | linear | sweep | tests) stages+=("$word") ;;
    *)
        echo "No stage '$word'. Usage: $0 [--small] [STAGE...], with stages ${all[*]}." >&2
        exit 2
        ;;
    esac
done
[ ${#stages[@]} -gt 0 ] || stages=("${all[@]}")

# The backends that this device should take. Named, they fail the check if they refuse.
found=$("$python" -c '
from jattn._engine.device import target
device = target()
capability = device.capability or 0
should_run = {"cudnn": capability >= 8, "splash": device.platform == "tpu", "mosaic": capability == 9}
print(device.platform, "tiled", *filter(should_run.get, should_run))') || exit
read -r platform backends <<<"$found"
if [ "$platform" = cpu ] && [ -z "$small" ]; then
    echo "JAX finds no GPU or TPU. Install the cuda or tpu extra, or rehearse with --small." >&2
    exit 1
fi
mkdir -p "$out" || exit
scratch=$(mktemp -d) # for the runs' checkpoints, which are no result
trap 'rm -rf "$scratch"' EXIT
ulimit -c 0

# Each step runs until the second $deadline, logs to $name.log, and notes how it ended.
# One that fails does not stop the next, so one run shows all that is wrong.
failed=()
run() {
    local verdict=passed start=$SECONDS left=$((deadline - SECONDS))
    # On SIGABRT, Python prints where each thread stands.
    timeout --signal ABRT --kill-after 10 $((left > 0 ? left : 1)) "$python" -m "$@" 2>&1 |
        tee "$out/$name.log" || { verdict=FAILED && failed+=("$name"); }
    echo "$name $verdict after $((SECONDS - start)) s" >>"$out/summary.txt"
}

check() {
    # shellcheck disable=SC2086 # one word for each backend
    run jattn $backends --json "$out/$name.json" "$@"
}

train() {
    run train --config accelerator --workdir "$scratch/$name" --set "$@" \
        ${small:+steps=2 length=8 d_model=16 num_layers=1 batch_size=4 eval_size=4}
}

benchmark() {
    run benchmarks "$@" --json "$out/$name.json" ${small:+--small --rounds 1}
}

for name in "${stages[@]}"; do
    echo "== $name"
    deadline=$((SECONDS + limit))
    case $name in
    first) # time that one step leaves goes to the next, and mosaic runs last of all
        name=first-speed deadline=$((deadline - limit * 13 / 20)) benchmark headline
        name=first-train deadline=$((deadline - limit * 8 / 20)) train steps=50
        name=first-values check --no-speed
        ;;
    check) check ${small:+--no-speed} ;;
    train) train steps=200 ;;
    race) benchmark accelerator ;;
    variants) benchmark variants ;;
    decode) benchmark bandwidth ;;
    linear) benchmark linear_chunks linear_step ;;
    sweep) benchmark sweep ;;
    tests)
        workers=$([ "$platform" = cuda ] && echo auto || echo 0) # a TPU belongs to one process
        files=(tests/backends/test_{cudnn,splash,conformance,edge_cases}.py tests/linear)
        [[ $backends != *mosaic* ]] || files+=(tests/slow/test_mosaic_values.py)
        JATTN_OPTIMIZE=1 run pytest -q -n "$workers" --maxprocesses 8 ${small:+--collect-only} \
            "${files[@]}"
        ;;
    esac
done

cat "$out/summary.txt"
echo "Results are in $out. Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} -eq 0 ]
