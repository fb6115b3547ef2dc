"""The `warpfeed` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from warpfeed import ops
from warpfeed.console import escape_text, format_json, print_line
from warpfeed.datasets.urls import has_credentials, redact_url
from warpfeed.demo import run_demo
from warpfeed.naming import (
    add_annotations,
    add_device,
    add_pixel_options,
    add_source,
    find_object,
    get_pixel_options,
    open_dataset,
    parse_local_path,
)
from warpfeed.offline.commands import add_commands
from warpfeed.preview import preview


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leave `message`, which may quote any argument, for `main` to escape."""
        self.print_usage(sys.stderr)
        raise _UsageError(message)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    prints_json = "--json" in arguments
    try:
        options = _parser().parse_args(arguments)
        prints_json = getattr(options, "json", False)
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            options.run(options)
    except Exception as error:  # a user's module may raise anything
        lines = _describe_error(error, arguments)
        if prints_json:
            print(format_json({"error": "\n".join(lines)}))
        message = "warpfeed: " + "\n".join(map(escape_text, lines))
        if isinstance(error, _UsageError):
            print(message, file=sys.stderr)
            sys.exit(2)
        sys.exit(message)
    except KeyboardInterrupt:
        sys.exit(130)


def _describe_error(error: Exception, arguments: Sequence[str]) -> list[str]:
    """Return the message and the notes of `error`, without the credentials in `arguments`."""
    is_plain = isinstance(error, OSError | ValueError | TypeError | ImportError | RuntimeError | _UsageError)
    text = str(error) if is_plain else f"{type(error).__name__}: {error}"
    if type(error) is ValueError:  # an op's error has its advice on a second line
        text = text.replace(".\n", ". ")
    lines = [text, *getattr(error, "__notes__", ())]
    for url in filter(has_credentials, arguments):
        lines = [line.replace(url, redact_url(url)) for line in lines]
    return lines


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warpfeed: warning: {escape_text(str(message))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="warpfeed", description="Compressed images to training batches.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_commands(commands)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        default = f"warpfeed-{name}.png"
        command.add_argument(
            "--out", type=parse_local_path, default=default, help="the picture (default: %(default)s)"
        )
        return command

    demo = add_command("demo", "time the ImageNet training recipe, and draw one batch")
    demo.add_argument(
        "folder", nargs="?", type=parse_local_path, help="images at any depth (default: generated samples)"
    )
    add_device(demo)
    demo.add_argument("--seconds", type=float, default=3, help="how long to time (default: %(default)s)")
    demo.set_defaults(
        run=lambda options: run_demo(options.folder, options.out, options.device, options.seconds)
    )

    sheet = add_command("preview", "draw what a recipe does to some of a dataset's samples")
    add_source(sheet)
    add_annotations(sheet)
    add_pixel_options(sheet)
    sheet.add_argument(
        "--ops",
        type=parse_local_path,
        metavar="MODULE:NAME",
        help="a list of ops (default: a random crop and flip)",
    )
    sheet.add_argument("--rows", type=int, default=8, help="how many samples (default: %(default)s)")
    sheet.add_argument(
        "--seed", type=int, default=0, help="of the samples and the draws (default: %(default)s)"
    )
    sheet.set_defaults(run=_preview)
    return parser


def _preview(options: argparse.Namespace) -> None:
    recipe = (
        find_object(options.ops) if options.ops else [ops.RandomResizedCrop(224), ops.RandomHorizontalFlip()]
    )
    settings = get_pixel_options(options) | {"rows": options.rows, "seed": options.seed}
    preview(open_dataset(options), recipe, device=options.device, **settings).save(options.out)
    print_line(
        f"The sheet is in {options.out}. Each row has a sample as it is stored, then the recipe's results."
    )
