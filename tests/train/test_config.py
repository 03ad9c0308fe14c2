import codecs
from pathlib import Path

import pytest

from train.config import SETTINGS, Config
from train.manage import config_files

CLEAN = 'task = "sort"  # é\nsteps = 1000\nlearning_rate = 0.001\nclip_norm = 1.0\n'
MEANT = {"task": "sort", "steps": 1000, "learning_rate": 0.001, "clip_norm": 1.0}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        b'Task = "SORT"\nSTEPS = 1e3\nlearning-rate = "1e-3"\nclip_norm = 1',
        b"task = ' Sort '\nsteps = '1_000'\nlearning_rate = 1e-3\nclip_norm = '1'",
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, data):
    path = tmp_path / "ma config é.toml"
    path.write_bytes(data)
    settings = config_files.read_settings(config_files.find(str(path)))
    assert repr(settings) == repr(MEANT)


def test_overrides_read_like_a_file():
    overrides = ["TASK='Sort'", "steps=5", "steps = 1e3", 'learning-rate="1e-3"', "clip_norm=1"]
    assert repr(config_files.parse_overrides(overrides)) == repr(MEANT)


@pytest.mark.parametrize("name", ["reverse", "sort", "recall", "hybrid", "text", "accelerator"])
def test_shipped_configs_are_valid_and_found_by_name(name):
    settings = config_files.read_settings(config_files.find(name.upper() + ".toml"))
    config = Config(**settings, text_file="book.txt" if name == "text" else "")
    assert config.task == {"accelerator": "reverse", "hybrid": "recall"}.get(name, name)


def test_a_relative_text_file_starts_where_it_was_written(tmp_path):
    (tmp_path / "a.toml").write_text("text_file = 'my é.txt'", encoding="utf-8")
    assert config_files.read_settings(tmp_path / "a.toml") == {
        "text_file": str(tmp_path / "my é.txt")
    }
    assert config_files.parse_overrides(["text_file=a=1"]) == {"text_file": str(Path.cwd() / "a=1")}


@pytest.mark.parametrize(
    "text", ['["mosaic", "auto"]', "[mosaic,auto]", "Mosaic, auto", "('mosaic', 'auto')"]
)
def test_backends_can_be_a_list(tmp_path, text):
    (tmp_path / "a.toml").write_text('backend = ["mosaic", "auto"]')
    from_file = config_files.read_settings(tmp_path / "a.toml")
    assert (
        config_files.parse_overrides([f"backend={text}"])
        == from_file
        == {"backend": ("mosaic", "auto")}
    )
    assert config_files.parse_overrides(["backend=[tiled]"]) == {"backend": "tiled"}


def test_a_saved_config_reads_back(tmp_path):
    config = Config(task="text", text_file=str(tmp_path / 'a "b"\\c\t😀'), learning_rate=1e-7)
    path = tmp_path / "config.toml"
    path.write_text(config_files.to_toml(config, {"format_version": 1}), encoding="utf-8")
    assert Config(**config_files.read_settings(path)) == config


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--set stpes=5", "Did you mean 'steps'?"),
        ("--set lr=1", "Did you mean 'learning_rate'?"),
        ("--set model.num_heads=1", "Did you mean 'num_heads'?"),
        ("--set zzz=1", "The keys are task,"),
        ("--set steps", "key=value"),
        ("--set steps=0", "steps must be a whole number from 1"),
        ("--set steps=1.5", "but is '1.5'"),
        ("--set learning_rate=nan", "learning_rate must be"),
        ("--set learning_rate=0,001", "but is '0,001'"),
        ("--set task=revers", "one of reverse, sort"),
        ("--set num_heads=5", "such as 65"),
        ("--set positions=rope d_model=12 num_heads=4", "such as 16"),
        ("--set length=2", "too few sequences"),
        ("--set linear_layers=2", "no softmax block"),
        ("--set task=recall length=11", "Raise symbols"),
        ("--set d_model=32768", "the limit is 4,000,000,000"),
        ("--set length=100000 batch_size=1000", "Lower batch_size"),
        ("--set d_model=1024 num_layers=256 batch_size=1000000", "GiB on each device"),
        ("--set backend=cudnn", "cudnn"),
        ("--set backend=cudnn,splash", "not splash"),
        ("--set backend=[mosaic,atuo]", "backend must be one of"),
        ("--set text_file=a.txt", "--config text"),
        ("--config text", "--set text_file=PATH"),
        ("--config text --set text_file=absent.txt", "absent.txt: No such file"),
        ("--config text --set text_file=.", "Is a directory"),
        ("--config absent\x1b[2J", "No config 'absent\\x1b[2J'"),
        ("--config ~absent.toml", "No config"),
        ("--workdir gs://bucket/run", "not a local folder"),
        ("--resume", "no run to resume"),
        ("--steps 5", "See --help"),
        ("--join-timeout 0", "from 1 to"),
        ("--process-id 0", "go together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "IP:PORT"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "less than"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(refusal, tmp_path, arguments, cause):
    assert cause in refusal(*arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"steps = 1\ntask = sort", "line 2"),
        (b'text_file = "C:\\Users\\me.txt"', "single quotes"),
        ("steps =\xa01".encode(), "in 'steps =\\xa01'"),
        (b"", "no settings"),
        (b"steps = true", "but is True"),
        (b"steps = [1]", "but is [1]"),
        (b"backend = []", "backend must be"),
        (b"backend = [['auto']]", "backend must be"),
        (b"steps = 1\nSteps = 2", "steps twice"),
        (b"[model]\nd_model = 8", "keys of [model]"),
        (b"[run]\nsteps = 8", "keys of [run]"),
        (b"text_file = 'caf\xe9.txt'", "not UTF-8"),
        ("steps = 1".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("steps = 1".encode("utf-16")[:-1], "damaged"),
        pytest.param(b"steps = " + b"[" * 5000, "not valid TOML", id="nested"),
        pytest.param(b"#" * 70_000, "limit of 65,536", id="large"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(refusal, tmp_path, data, cause):
    (tmp_path / "mine.toml").write_bytes(data)
    line = refusal("--config", "mine.toml")
    assert cause in line
    assert "mine.toml" in line or "caf" in line


def test_help_lists_every_setting_and_config(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--help")
    text = capsys.readouterr().out
    assert all(name in text for name in [*SETTINGS, *config_files.shipped()])
