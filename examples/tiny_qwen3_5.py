"""Builds a tiny Qwen3.5 from converted layers, and checks its tokens against transformers'.

Three of its four layers are linear attention, and the last is softmax attention. generate.py needs
to know nothing of that. Needs the `peers` extra (pip install '.[peers]'), and downloads nothing.
"""

import tempfile
from typing import Any

import generate
import torch
import transformers

PROMPTS = [[3, 14, 15, 92, 65, 35, 89, 79, 32], [27], [16, 18, 3, 39]]
STEPS = 12


def random_model() -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=100,
        hidden_size=48,
        intermediate_size=20,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=3,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=7,
        linear_value_head_dim=10,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    for parameter in model.parameters():  # the norms too, so that every weight matters
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def main() -> None:
    theirs = random_model()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = generate.load(folder)
    print("layers:", *(type(block.attention.module).__name__ for block in ours.blocks))

    completions = generate.generate(ours, PROMPTS, STEPS)  # all prompts in one batch
    for prompt, tokens in zip(PROMPTS, completions, strict=True):
        print(prompt, "->", tokens)
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=STEPS, do_sample=False)
        if tokens != expected[0, -STEPS:].tolist():
            raise SystemExit(f"transformers gives {expected[0, -STEPS:].tolist()}.")
    print("These are transformers' own tokens.")


if __name__ == "__main__":
    main()
