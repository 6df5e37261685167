"""The `gradsurgery` command. Only the command that is asked for gets imported."""

from __future__ import annotations

import argparse
import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import util

from gradsurgery_integrations._python import require_trainer_python
from gradsurgery_integrations._shortages import describe_shortage
from gradsurgery_integrations.cli.torchrun import rank_and_size, run_as_rank

COMMANDS = {
    "demo": ("DemoCommand", "Build a small city, train one-view 3DGS and ours, and show both."),
    "train": ("TrainCommand", "Train Gaussian splats on a scene."),
    "view": ("ViewCommand", "Look at a model in the browser."),
    "eval": ("EvalCommand", "Score a model by regime: PSNR, SSIM and LPIPS."),
    "render": ("RenderCommand", "Render a flight as a video, or pictures from given cameras."),
    "cameras": ("CamerasCommand", "Find the near and far regimes of a capture."),
    "compare": ("CompareCommand", "Train recipes over seeds and test the differences."),
    "export": ("ExportCommand", "Write a trained model as a PLY or an SPZ."),
}
_SPLAT_EXTRA = (
    "gsplat", "matplotlib", "numba", "PIL", "pycolmap", "rich", "scipy", "trimesh", "tyro",
)  # fmt: skip


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status. Bad input is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may lack a letter of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        require_trainer_python()
    except ImportError as error:
        return _fail(str(error))
    arguments = list(sys.argv[1:] if argv is None else argv)
    rank, ranks = rank_and_size()
    if rank > 0 and arguments[:1] != ["train"]:
        return 0  # rank 0 answers
    name = _parser().parse_args(arguments[:1]).command
    try:
        require_modules(f"`gradsurgery {name}`", _SPLAT_EXTRA)
        if ranks == 1:
            _run(name, arguments[1:])
        elif name == "train":
            run_as_rank(lambda: _run(name, arguments[1:]))
        else:
            raise ValueError(f"only train is shared among ranks: run {name} without torchrun")
    except Exception as error:
        shortage = describe_shortage(error)
        if shortage is None and not isinstance(error, (ValueError, OSError)):
            raise
        return _fail((f"on rank {rank}: " if rank else "") + (shortage or str(error)))
    except KeyboardInterrupt as interrupt:
        print(f"Stopped: {interrupt}" if interrupt.args else "Stopped.", file=sys.stderr)
        return 130
    return 0


def require_modules(purpose: str, modules: Sequence[str]) -> None:
    """Refuse to go on without these modules of the splat extra."""
    missing = [module for module in modules if util.find_spec(module) is None]
    if missing:
        raise ValueError(
            f"{purpose} needs the splat extra (missing: {', '.join(missing)}). "
            'In the gradsurgery checkout, run: pip install ".[splat]"'
        )


def _parser() -> argparse.ArgumentParser:
    from importlib import metadata  # not in Python 3.7, which must get as far as its error

    # argparse rather than tyro, so that this much works without the extra.
    parser = argparse.ArgumentParser(
        prog="gradsurgery",
        description="Gaussian splatting for captures that mix near and far cameras.",
        epilog="Run `gradsurgery COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("gradsurgery"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _run(name: str, arguments: list[str]) -> None:
    import tyro

    command = pkgutil.resolve_name(f"{__name__}.{name}:{COMMANDS[name][0]}")
    default = command.defaults(arguments) if hasattr(command, "defaults") else tyro.MISSING_NONPROP
    tyro.cli(
        command,
        prog=f"gradsurgery {name}",
        args=arguments,
        default=default,
        config=(tyro.conf.OmitArgPrefixes,),
    ).run()


def printable(text: str) -> str:
    """One line, with no control characters for a terminal to act on."""
    return "".join(char if char.isprintable() else " " for char in text)


def _fail(message: str) -> int:
    print(f"gradsurgery: error: {printable(message)}", file=sys.stderr)
    return 1
