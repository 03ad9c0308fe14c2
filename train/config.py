"""The settings of a run, each with its default, meaning and range."""

import dataclasses
import difflib
import math
from typing import Any

from train.errors import TrainError

MAX_PARAMETERS = 4 * 10**9
MAX_TOKENS = 2**25  # in one batch, and in the evaluation set
_MIN_PROMPTS = 256  # with fewer, a toy task cannot be split into seen and unseen prompts
_BACKENDS = ("auto", "reference", "tiled", "native", "cudnn", "mosaic", "splash")

# Changing one of these on resume would give another model, or train it on its held-out data.
IMMUTABLE = (
    "task",
    "length",
    "symbols",
    "d_model",
    "num_layers",
    "num_heads",
    "linear_layers",
    "positions",
    "seed",
)


def _setting(default: Any, meaning: str, *allowed: Any) -> Any:
    """`allowed` is a number's least and greatest value, or a string's choices."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "allowed": allowed})


@dataclasses.dataclass(frozen=True)
class Config:
    task: str = _setting("reverse", "what to learn", "reverse", "sort", "recall", "text")
    text_file: str = _setting("", "the file that the text task learns")
    length: int = _setting(10, "symbols to reverse or sort, pairs, or bytes of context", 1, 2**20)
    symbols: int = _setting(10, "different symbols in a toy task", 2, 2**16)

    d_model: int = _setting(64, "width of the model", 1, 2**15)
    num_layers: int = _setting(2, "Transformer blocks", 1, 256)
    num_heads: int = _setting(2, "attention heads in each block", 1, 512)
    linear_layers: int = _setting(0, "linear blocks before each softmax block", 0, 256)
    positions: str = _setting("learned", "how tokens know their place", "learned", "rope")
    dtype: str = _setting("float32", "type of the activations", "float32", "bfloat16")
    backend: str | tuple[str, ...] = _setting("auto", "what computes attention", *_BACKENDS)

    steps: int = _setting(1000, "optimizer steps in all", 1, 10**9)
    batch_size: int = _setting(32, "sequences in a step, over all devices", 1, 2**20)
    learning_rate: float = _setting(3e-3, "AdamW's peak rate", 1e-12, 1e6)
    warmup: float = _setting(0.1, "share of the steps spent warming up", 0, 0.9)
    weight_decay: float = _setting(0.01, "AdamW's decay of the matrices", 0, 100)
    clip_norm: float = _setting(1.0, "greatest norm of a gradient", 1e-12, 1e12)
    seed: int = _setting(0, "seed of the weights and the batches", 0, 2**31 - 1)

    eval_every: int = _setting(50, "steps between rows of metrics", 1, 10**9)
    eval_size: int = _setting(512, "held-out sequences to evaluate", 1, 2**20)
    checkpoint_every: int = _setting(250, "steps between checkpoints", 1, 10**9)

    def __post_init__(self) -> None:
        self._check_task()
        multiple = self.num_heads * (2 if self.positions == "rope" else 1)
        if self.d_model % multiple:
            raise TrainError(
                f"d_model = {self.d_model} must be a multiple of {multiple} with num_heads = "
                f"{self.num_heads} and {self.positions} positions, such as "
                f"{math.ceil(self.d_model / multiple) * multiple}."
            )
        if not self.softmax_blocks:
            raise TrainError(
                f"linear_layers = {self.linear_layers} leaves no softmax block among num_layers = "
                f"{self.num_layers}. Make it less than num_layers."
            )
        if self.matrix_parameters > MAX_PARAMETERS:
            raise TrainError(
                f"This model has {self.matrix_parameters:,} parameters, and the limit is "
                f"{MAX_PARAMETERS:,}. Lower d_model, num_layers or length."
            )
        for key in ("batch_size", "eval_size"):
            if (tokens := getattr(self, key) * self.context) > MAX_TOKENS:
                raise TrainError(
                    f"{key} = {getattr(self, key)} makes {tokens:,} tokens, and the limit is "
                    f"{MAX_TOKENS:,}. Lower {key} or length."
                )

    def _check_task(self) -> None:
        if self.task == "text":
            if not self.text_file:
                raise TrainError("The text task needs a file: add --set text_file=PATH.")
        elif self.text_file:
            raise TrainError(f"The {self.task} task reads no text_file. Use --config text.")
        elif self.task == "recall" and self.length > self.symbols:
            raise TrainError(
                f"length = {self.length} pairs need as many different keys, but symbols = "
                f"{self.symbols}. Raise symbols or lower length."
            )
        elif self.symbols ** min(self.length, 8) < _MIN_PROMPTS:
            raise TrainError(
                f"symbols = {self.symbols} and length = {self.length} give too few sequences to "
                f"hold some out. Raise either until symbols ** length is {_MIN_PROMPTS} or more."
            )

    @property
    def context(self) -> int:
        """Tokens that the model reads in one sequence."""
        return self.length * {"text": 1, "recall": 4}.get(self.task, 2)

    @property
    def vocabulary(self) -> int:
        """Bytes; or the symbols and a separator, with recall's keys as symbols of their own."""
        return {"text": 256, "recall": 2 * self.symbols + 1}.get(self.task, self.symbols + 1)

    @property
    def head_width(self) -> int:
        return self.d_model // self.num_heads

    @property
    def softmax_blocks(self) -> range:
        """The other blocks use linear attention."""
        return range(self.linear_layers, self.num_layers, self.linear_layers + 1)

    @property
    def matrix_parameters(self) -> int:
        """All parameters but biases and norms, known before any is built."""
        rows = 2 * self.vocabulary + (self.context if self.positions == "learned" else 0)
        # A linear block also has a gate, three convolutions of four taps, and two gates a head.
        linear = self.num_layers - len(self.softmax_blocks)
        rows += linear * (self.d_model + 12 + 2 * self.num_heads)
        return (12 * self.num_layers * self.d_model + rows) * self.d_model


SETTINGS = {field.name: field for field in dataclasses.fields(Config)}


def allowed_values(key: str) -> str:
    kind, allowed = SETTINGS[key].type, SETTINGS[key].metadata["allowed"]
    if key == "backend":
        return f"one of {', '.join(allowed)}, or a list to try in turn, such as [mosaic,auto]"
    if kind is str:
        return "one of " + ", ".join(allowed) if allowed else "a path"
    if kind is int:
        return f"a whole number from {allowed[0]} to {allowed[1]}"
    return f"a number from {allowed[0]:g} to {allowed[1]:g}"


def clean_setting(key: str, value: Any) -> tuple[str, Any]:
    """Check one setting, forgiving letter case, quoted numbers, 1 for 1.0 and 1e3 for 1000."""
    name = key.strip().lower().replace("-", "_")
    if name not in SETTINGS:
        raise TrainError(f"Unknown key {key!r}. {_suggestion(name)}")
    kind, allowed = SETTINGS[name].type, SETTINGS[name].metadata["allowed"]
    if name == "backend":
        # A TOML list, or its text from --set, where the shell may have removed the quotes.
        parts = value if isinstance(value, list) else str(value).strip(" []()").split(",")
        names = tuple(dict.fromkeys(str(part).strip(" '\"").lower() for part in parts))
        if names and set(names) <= set(allowed):
            return name, names if len(names) > 1 else names[0]
    elif kind is not str:
        number = _number(value)
        if allowed[0] <= number <= allowed[1] and (kind is float or number.is_integer()):
            return name, number if kind is float else int(number)
    elif isinstance(value, str):
        if not allowed and "\0" not in value:
            return name, value
        if value.strip().lower() in allowed:
            return name, value.strip().lower()
    raise TrainError(f"{name} must be {allowed_values(name)}, but is {value!r:.80}.")


def _number(value: Any) -> float:
    """NaN, which is in no range, for what is not a number."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _suggestion(name: str) -> str:
    initials = ["learning_rate"] if name == "lr" else []
    close = initials or difflib.get_close_matches(name, SETTINGS, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(SETTINGS)}."
