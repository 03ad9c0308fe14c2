"""examples/explore.py, beside the attention weights that transformers gives."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from examples import generate

TEXT = "猫が好き 🙂\n\n  two  spaces"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(generate.__file__).parent)
    return importlib.import_module("explore")


def test_labels_spell_the_text(example):
    ids, labels = example.tokenize(generate.load_tokenizer(), TEXT)
    assert len(ids) == len(labels) and "".join(labels) == TEXT


def test_every_layers_statistics_and_the_command(example, tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=49152, initializer_range=0.3)
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    peer.save_pretrained(tmp_path)
    ids = [3, 1, 4, 1, 5, 9, 2]
    expected = peer(torch.tensor([ids]), output_attentions=True).attentions
    found = example.statistics_by_layer(generate.load(str(tmp_path)), ids)
    for statistics, weights in zip(found, expected, strict=True):
        np.testing.assert_allclose(statistics.weight_map, weights.detach(), atol=1e-5)

    generate.load_tokenizer().save(str(tmp_path / "tokenizer.json"))
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, encoding="utf-8-sig")  # as Windows may save it
    monkeypatch.setattr(sys, "argv", ["explore.py", ".", "text.txt", "--tokens", "7"])
    example.main()
    assert "3 layers on 7 of the text's" in capsys.readouterr().out
    assert '"lengths":[7,7],"queries":["\\u732b"' in Path("attention.html").read_text(
        encoding="utf-8"
    )
