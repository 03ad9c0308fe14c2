"""The data. A batch depends on its random generator alone, so resuming needs no saved position."""

import abc
import hashlib
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from train import textfile
from train.config import Config
from train.errors import TrainError


class Batch(NamedTuple):
    tokens: np.ndarray  # [batch, context + 1]
    scored: np.ndarray  # the same shape: True for a token that the model has to predict


class Task(abc.ABC):
    checksum = 0  # of the data, where the config does not determine it
    temperature = 0.0  # of the final samples
    note = ""  # what the user should know about the data

    def __init__(self, config: Config) -> None:
        self.config = config

    @abc.abstractmethod
    def random_batch(self, rng: np.random.Generator, size: int, held_out: bool) -> Batch: ...

    @abc.abstractmethod
    def to_text(self, tokens: np.ndarray) -> str: ...

    def training_batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self.config.seed, step])
        return self.random_batch(rng, self.config.batch_size, held_out=False)

    def evaluation_set(self) -> Batch:
        return self.random_batch(np.random.default_rng(0), self.config.eval_size, held_out=True)

    def samples(self, size: int) -> Batch:
        """Held-out sequences for the model to fill in where they are scored."""
        return self.random_batch(np.random.default_rng(1), size, held_out=True)


class ToyTask(Task):
    """A prompt, a separator (the last token of the vocabulary) and an answer."""

    @abc.abstractmethod
    def examples(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Prompts and their answers, both [size, context / 2]."""

    def random_batch(self, rng: np.random.Generator, size: int, held_out: bool) -> Batch:
        rows: list[np.ndarray] = []
        separator = [self.config.vocabulary - 1]
        while len(rows) < size:
            for prompt, answer in zip(*self.examples(rng, size), strict=True):
                if _is_held_out(prompt) == held_out and len(rows) < size:
                    rows.append(np.concatenate([prompt, separator, answer], dtype=np.int32))
        tokens = np.stack(rows)
        return Batch(tokens, self.scored(tokens))

    def scored(self, tokens: np.ndarray) -> np.ndarray:
        return np.indices(tokens.shape)[1] > self.config.context // 2

    def to_text(self, tokens: np.ndarray) -> str:
        return " ".join(self._name(token) for token in tokens.tolist())

    def _name(self, token: int) -> str:
        if token == self.config.vocabulary - 1:
            return "|"
        key = token - self.config.symbols
        return str(token) if key < 0 else chr(ord("a") + key) if key < 26 else f"k{key}"


def _is_held_out(prompt: np.ndarray) -> bool:
    """One prompt in eight, by its content, so no seed or length of run can ever train on it."""
    return hashlib.blake2b(prompt.astype("<i4").tobytes(), digest_size=1).digest()[0] < 32


class Reverse(ToyTask):
    """3 1 4 | 4 1 3"""

    def examples(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        prompts = rng.integers(self.config.symbols, size=(size, self.config.length))
        return prompts, prompts[:, ::-1]


class Sort(ToyTask):
    """3 1 4 | 1 3 4"""

    def examples(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        prompts = rng.integers(self.config.symbols, size=(size, self.config.length))
        return prompts, np.sort(prompts)


class Recall(ToyTask):
    """c 3 a 1 f 4 | a 1 f 4 c 3: the keys come back in a new order, and the values are scored."""

    def examples(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        symbols, length = self.config.symbols, self.config.length
        keys = symbols + np.stack([rng.choice(symbols, length, replace=False) for _ in range(size)])
        pairs = np.stack([keys, rng.integers(symbols, size=keys.shape)], axis=-1)
        order = rng.random((size, length, 1)).argsort(axis=1)
        return pairs.reshape(size, -1), np.take_along_axis(pairs, order, 1).reshape(size, -1)

    def scored(self, tokens: np.ndarray) -> np.ndarray:
        return super().scored(tokens) & (tokens < self.config.symbols)


class Text(Task):
    """The next byte of a file, whose last tenth is held out."""

    temperature = 0.7
    _SAMPLE_BYTES = 128

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # A copy on disk: memory does not grow with the file, and editing it cannot upset the run.
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        self._size = self._copy_as_utf8(Path(config.text_file))
        self._window = config.context + 1
        if self._size < 2 * self._window:
            raise TrainError(
                f"{config.text_file} has {self._size:,} bytes, and length = {config.length} needs "
                f"at least {2 * self._window:,}. Use a longer text or a lower length."
            )
        self._split = self._size - max(self._size // 10, self._window)

    def _copy_as_utf8(self, path: Path) -> int:
        unicode = True
        for chunk in textfile.read_chunks(path):
            unicode = unicode and textfile.is_unicode(chunk)
            data = chunk.encode(errors="surrogateescape")
            self.checksum = zlib.crc32(data, self.checksum)
            try:
                while data:
                    data = data[self._copy.write(data) :]
            except OSError as error:
                raise TrainError(
                    f"Could not copy the text to {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for it."
                ) from error
        if not unicode:
            self.note = f"{path} is not UTF-8, so its bytes are learned as they are."
        return self._copy.tell()

    def random_batch(self, rng: np.random.Generator, size: int, held_out: bool) -> Batch:
        first, end = (self._split, self._size) if held_out else (0, self._split)
        tokens = np.empty((size, self._window), np.int32)
        for row, start in enumerate(rng.integers(first, end - self._window + 1, size)):
            self._copy.seek(start)
            tokens[row] = np.frombuffer(self._copy.read(self._window), np.uint8)
        return Batch(tokens, np.indices(tokens.shape)[1] > 0)

    def samples(self, size: int) -> Batch:
        tokens = super().samples(size).tokens[:, : self._SAMPLE_BYTES]
        return Batch(tokens, np.indices(tokens.shape)[1] >= tokens.shape[1] // 2)

    def to_text(self, tokens: np.ndarray) -> str:
        return tokens.astype(np.uint8).tobytes().decode(errors="backslashreplace")


_TASKS: dict[str, type[Task]] = {"reverse": Reverse, "sort": Sort, "recall": Recall, "text": Text}


def make_task(config: Config) -> Task:
    return _TASKS[config.task](config)


def frequency_loss(batch: Batch) -> float:
    """The entropy of the scored tokens: the least loss, in nats, of a model blind to context."""
    _, counts = np.unique(batch.tokens[batch.scored], return_counts=True)
    shares = counts / counts.sum()
    return float(shares @ np.log(1 / shares))
