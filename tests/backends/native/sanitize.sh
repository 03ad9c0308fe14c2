#!/usr/bin/env bash
# Runs the kernel's tests, with more odd shapes, under AddressSanitizer and UBSan. Needs Linux and
# g++. PYTHON names an interpreter with the `test` extra; further arguments go to pytest.
set -euo pipefail
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
root=$(cd "$(dirname "$0")/../../.." && pwd)

# Build in a copy, so the checkout keeps its fast kernel.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$root/jattn" "$root/tests" "$root/pyproject.toml" "$copy"
cd "$copy"
rm -f jattn/_backends/native/*.so

headers=$("$python" -c 'import jax; print(jax.ffi.include_dir())')
digest=$(cat $(LC_ALL=C ls jattn/_backends/native/src/*) | sha256sum | cut -c1-16)
sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
printf '%s\n' jattn/_backends/native/src/*.cc | xargs -n 1 -P "$(nproc)" \
    g++ -c -std=c++17 -O1 -g1 -fPIC -Wall -Wextra -Werror $sanitizers \
    -isystem "$headers" -DJATTN_JAXLIB_VERSION='"0"' -DJATTN_STAMP="jattn_sources_$digest"
g++ -shared $sanitizers ./*.o -o jattn/_backends/native/libjattn.so

# Python was not built with the sanitizer, so its runtime is preloaded, and libstdc++ with it for
# exceptions. Python does not free everything at exit, so leaks are not checked.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu JATTN_REQUIRE_NATIVE=1 \
    JATTN_KERNEL_CASES="${JATTN_KERNEL_CASES:-45}" \
    "$python" -m pytest -q --capture=sys tests/backends/native "$@"
