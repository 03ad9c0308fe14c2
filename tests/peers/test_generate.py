import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from examples import generate as example


def test_greedy_tokens_equal_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL, padding_side="left")
    prompts = [*example.PROMPTS, "Hello"]
    token_lists = tokenizer(prompts).input_ids
    assert len(set(map(len, token_lists))) == len(prompts)
    peer = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    expected = peer.generate(**batch, max_new_tokens=32, do_sample=False)[:, -32:]
    assert example.generate(example.load(), token_lists, 32) == expected.tolist()


@pytest.mark.parametrize("family", ["mistral", "smollm3"])
def test_a_sharded_model_with_a_window_and_its_own_output_matrix(tmp_path, family):
    sizes = {"hidden_size": 48, "intermediate_size": 20, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 4}
    others = {"eos_token_id": None, "pad_token_id": None, "tie_word_embeddings": False}
    if family == "smollm3":
        others |= {"use_sliding_window": True, "no_rope_layer_interval": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **heads, **others, initializer_range=0.3
    )
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    peer.save_pretrained(tmp_path, max_shard_size="20KB")
    prompts = [[3, 1, 4, 1, 5, 9, 2], [7]]
    expected = [
        peer.generate(torch.tensor([p]), max_new_tokens=9)[0, -9:].tolist() for p in prompts
    ]
    model = example.load(str(tmp_path))
    assert example.generate(model, prompts, 9) == expected
    with pytest.raises(ValueError, match="empty"):
        example.generate(model, [[3], []], 9)


def test_another_kind_of_block_is_refused(tmp_path):
    transformers.GraniteConfig(residual_multiplier=0.2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not Llama-style"):
        example.load(str(tmp_path))


def test_the_command_needs_no_pytorch():
    script = "import sys; sys.modules['torch'] = None; from examples.generate import main; main()"
    command = [sys.executable, "-c", script, "--steps", "2", "The capital of France is"]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_tiny_qwen3_5_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := Path(example.__file__).parent)
    runpy.run_path(str(folder / "tiny_qwen3_5.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["layers:", *["LinearAttention"] * 3, "MultiHeadAttention"]
    assert len({line.partition("->")[2] for line in lines[1:4]}) == 3
    assert lines[-1] == "These are transformers' own tokens."
