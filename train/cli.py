"""The command line."""

import argparse
import os
import signal
import textwrap
from pathlib import Path
from typing import Any, NoReturn

from train.config import SETTINGS, Config, allowed_values
from train.errors import TrainError
from train.manage import config_files, display

_DEFAULT_CONFIG = "reverse"
_MAX_JOIN_SECONDS = 24 * 60 * 60
_EXAMPLES = """\
examples:
  python -m train
  python -m train --config sort --set steps=500 num_layers=3
  python -m train --config text --set text_file=book.txt --workdir runs/book
  python -m train --resume --workdir runs/book
"""


def main(argv: list[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        _check_cluster_options(args)
        requested = _requested_settings(args)
        # JAX takes seconds to import, so help and most mistakes are answered without it.
        from train.manage import cluster, session

        if args.distributed or args.coordinator:
            cluster.join(args.coordinator, args.num_processes, args.process_id, args.join_timeout)
        return session.run(requested, args.workdir, args.resume)
    except TrainError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    display.say_error(message)
    return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainError(f"{message}. See --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m train",
        description="Train a small Transformer built on jattn, on all the devices that JAX finds.",
        epilog=f"{_EXAMPLES}\n{_settings_help()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        metavar="NAME|PATH",
        help=f"{', '.join(config_files.shipped())}, or a TOML file (default: {_DEFAULT_CONFIG})",
    )
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="change settings of the config; they are listed below",
    )
    parser.add_argument(
        "--workdir",
        metavar="FOLDER",
        type=_local_folder,
        help="the run's folder (default: a new one under runs/, or with --resume the latest there)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue a run, with the config that it saved"
    )
    hosts = parser.add_argument_group("several processes")
    hosts.add_argument(
        "--distributed",
        action="store_true",
        help="let JAX find the other processes. Start one per GPU on Slurm or Open MPI, and one "
        "per host on Cloud TPU",
    )
    hosts.add_argument(
        "--coordinator",
        metavar="IP:PORT",
        help="or start one per host, which takes all its devices, and say where process 0 listens,",
    )
    hosts.add_argument("--num-processes", metavar="N", type=int, help="how many there are,")
    hosts.add_argument("--process-id", metavar="I", type=int, help="and which this is, from 0")
    hosts.add_argument(
        "--join-timeout",
        metavar="SECONDS",
        type=int,
        default=300,
        help="how long to wait for all of them to start (default: %(default)s)",
    )
    return parser


def _settings_help() -> str:
    lines = ["settings, with the value that each has when a config leaves it out:"]
    for key, setting in SETTINGS.items():
        start = f"  {key}={setting.default}".ljust(24)
        text = f"{setting.metadata['meaning']}: {allowed_values(key)}"
        lines += textwrap.wrap(text, 79, initial_indent=start, subsequent_indent=" " * 24)
    return "\n".join(lines)


def _local_folder(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not text or "://" in text or path.is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a local folder")
    return path


def _check_cluster_options(args: argparse.Namespace) -> None:
    if not 1 <= args.join_timeout <= _MAX_JOIN_SECONDS:
        raise TrainError(
            f"--join-timeout is {args.join_timeout}, but must be from 1 to {_MAX_JOIN_SECONDS}."
        )
    options = (args.coordinator, args.num_processes, args.process_id)
    if options == (None, None, None):
        return
    if None in options:
        raise TrainError("--coordinator, --num-processes and --process-id go together.")
    host, _, port = args.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise TrainError(f"--coordinator must be IP:PORT, but is {args.coordinator!r}.")
    if not 0 <= args.process_id < args.num_processes:
        raise TrainError(
            f"--process-id is {args.process_id}, but must be at least 0 and less than "
            f"--num-processes, which is {args.num_processes}."
        )


def _requested_settings(args: argparse.Namespace) -> dict[str, Any]:
    requested = {}
    if args.config is not None:
        requested = config_files.read_settings(config_files.find(args.config))
    elif not args.resume:
        requested = config_files.read_settings(config_files.shipped()[_DEFAULT_CONFIG])
    requested |= config_files.parse_overrides(args.set)
    if not args.resume:
        Config(**requested)  # checks the settings against each other
    return requested
