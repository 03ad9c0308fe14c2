"""mosaic, compiled for GPUs that are not here. Nothing is run."""

import re

import pytest

from tests.compiled import programs

EVERYTHING = "causal, packed, padding, array, cap, alibi, bias, dropout, sinks"


def check(report, *names):
    assert sorted(kernel.name for kernel in report.kernels) == sorted(names)
    # With fewer at launch, a computing warpgroup would wait for ever for its share of registers.
    assert all(kernel.registers in (168, 255) for kernel in report.kernels), report.kernels
    # ptxas says so when it ignores that share, or waits for each product in turn.
    assert "setmaxnreg" not in report.log and "serialized" not in report.log, report.log


def spills(report, name):
    return sum(kernel.spilled_bytes for kernel in report.kernels if kernel.name == name)


@pytest.mark.parametrize(
    ("features", "width"),
    [
        ("causal", 128),
        ("window, padding, alibi, offsets", 128),
        ("chunked, lengths, dropout", 64),
        (f"prefix, {EVERYTHING}", 128),
    ],
)
def test_forward_spills_nothing(apart, features, width):
    report = apart(programs.attention, features, d_k=width)
    check(report, "forward")
    assert spills(report, "forward") == 0


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (
            "causal, half bias, dropout",
            {"d_k": 256, "q_len": 1001, "dtype": "float16", "x64": True},
        ),
        ("own mask, own modifier, sinks", {"d_k": 64, "d_v": 80, "q_len": 40}),
    ],
)
def test_backward(apart, features, options):
    report = apart(programs.attention, features, backward=True, **options)
    check(report, "forward", "dq", *["dkv"] * (1 if options["d_k"] == 64 else 2))


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("causal, offsets, padding, cap, alibi, sinks", {"d_k": 64, "q_len": 5}),
        ("lengths, bias", {"d_k": 256, "kv_heads": 8, "dtype": "float16"}),
    ],
)
def test_decoding(apart, features, options):
    report = apart(programs.attention, features, **{"q_len": 1, "k_len": 2**15} | options)
    check(report, "decode")
    assert spills(report, "decode") == 0
    assert report.temporary_bytes < 2**23  # K alone takes 2**24 bytes or more


def test_a_layer_decodes_without_copying_its_cache(apart):
    report = apart(programs.decoding_step)
    check(report, "decode")
    assert report.temporary_bytes < 2**25  # of a cache of 2**28


def test_memory_is_linear(apart):
    options = {"q_len": 16384, "kv_heads": 8, "backward": True}
    report = apart(programs.attention, "causal, packed, cap", **options)
    check(report, "forward", "dq", "dkv")
    assert spills(report, "forward") == 0
    assert report.temporary_bytes < 2**30


@pytest.mark.parametrize(
    ("program", "arguments", "q_on_a_device"),
    [
        (programs.sharded_heads, {"kind": "Explicit"}, "4,1024,64"),
        (programs.training_step, {"backend": "mosaic"}, "128,512,64"),
    ],
)
def test_four_gpus_gather_nothing(apart, program, arguments, q_on_a_device):
    report = apart(program, **arguments)
    assert {kernel.name for kernel in report.kernels} == {"forward", "dq", "dkv"}
    assert not re.search("all-gather|all-to-all|collective-permute", report.hlo)
    calls = [line for line in report.hlo.splitlines() if 'target="mosaic_gpu' in line]
    assert calls and all(f"bf16[{q_on_a_device}]" in line for line in calls)


@pytest.mark.parametrize("gpu", ["A100", "B200", "5090"])
def test_other_gpus_get_a_refusal(apart, gpu):
    with pytest.raises(ValueError, match=f"needs an NVIDIA Hopper GPU.*{gpu}"):
        apart(programs.attention, "causal, cap", gpu=gpu)
