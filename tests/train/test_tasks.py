import math

import numpy as np
import pytest

from train.config import Config
from train.errors import TrainError
from train.tasks import Batch, frequency_loss, make_task

TEXT = "".join(f"Line {number}: naïve 日本語\n" for number in range(40))


def text_task(tmp_path, data, **settings):
    path = tmp_path / "mon texte é.txt"
    path.write_bytes(data)
    return make_task(Config(task="text", text_file=str(path), **settings))


@pytest.mark.parametrize(("name", "solve"), [("reverse", reversed), ("sort", sorted)])
def test_the_scored_tokens_are_the_answer(name, solve):
    batch = make_task(Config(task=name, length=5, symbols=7)).training_batch(1)
    for tokens, scored in zip(*batch, strict=True):
        assert list(tokens[scored]) == list(solve(tokens[:5]))
        assert tokens[5] == 7 > tokens[:5].max()


def test_recall_scores_the_value_of_each_key():
    batch = make_task(Config(task="recall", length=4, symbols=7)).training_batch(1)
    for tokens, scored in zip(*batch, strict=True):
        table = dict(tokens[:8].reshape(4, 2))
        assert sorted(tokens[9::2]) == sorted(table)
        assert list(tokens[scored]) == [table[key] for key in tokens[9::2]]
    assert (batch.tokens[:, :8] != batch.tokens[:, 9:]).any()


@pytest.mark.parametrize("name", ["reverse", "sort", "recall"])
def test_training_never_sees_a_held_out_prompt(name):
    # So few prompts exist that training draws nearly all that it may.
    task = make_task(Config(task=name, length=4, symbols=4, batch_size=1000, seed=3))

    def prompts(batch):
        return {tuple(row) for row in batch.tokens[:, : task.config.context // 2]}

    seen = prompts(task.training_batch(1)) | prompts(task.training_batch(2))
    unseen = prompts(task.evaluation_set()) | prompts(task.samples(3))
    assert len(seen) > 200 and len(unseen) > 20
    assert not seen & unseen


def test_a_batch_depends_on_its_seed_and_step_alone():
    def tokens(seed, step):
        return make_task(Config(seed=seed)).training_batch(step).tokens.tolist()

    assert tokens(1, 2) == tokens(1, 2)
    assert tokens(1, 3) != tokens(1, 2) != tokens(2, 2)


def test_the_last_tenth_of_a_text_is_held_out(tmp_path):
    task = text_task(tmp_path, bytes(range(20, 120)), length=4, batch_size=2000)
    assert set(task.training_batch(1).tokens.flat) == set(range(20, 110))
    assert set(task.evaluation_set().tokens.flat) == set(range(110, 120))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    clean = text_task(tmp_path, TEXT.encode())
    saved = text_task(tmp_path, TEXT.replace("\n", line_end).encode(encoding))
    assert saved.checksum == clean.checksum
    tokens = saved.training_batch(1).tokens
    np.testing.assert_array_equal(tokens, clean.training_batch(1).tokens)
    assert all(bytes(row) in TEXT.encode() for row in tokens.tolist())


def test_another_encoding_is_learned_as_bytes_with_a_note(tmp_path):
    task = text_task(tmp_path, "café ".encode("cp1252") * 20)
    assert set(task.training_batch(1).tokens.flat) == set(b"caf\xe9 ")
    assert "not UTF-8" in task.note


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "has 0 bytes"), (b"x" * 21, "at least 22"), (b"\x1f\x8b\x08\0" * 9, "compressed")],
)
def test_an_unusable_text_is_refused(tmp_path, data, cause):
    with pytest.raises(TrainError, match=cause):
        text_task(tmp_path, data)


def test_frequency_loss_is_the_entropy_of_the_scored_tokens():
    batch = Batch(np.array([[9, 1, 1, 2, 3]]), np.array([[False, True, True, True, True]]))
    assert frequency_loss(batch) == pytest.approx(1.5 * math.log(2))
