"""The `megaroll` command. Each command has a file, and imports torch only once it runs."""

import sys
import traceback
from typing import Annotated, NoReturn

import typer

from megaroll import __version__
from megaroll.base import vllm_names
from megaroll.base.errors import MegarollError
from megaroll.cli import console, launch
from megaroll.cli.compare import compare
from megaroll.cli.convert import convert
from megaroll.cli.eval import evaluate
from megaroll.cli.flags import with_flag_groups
from megaroll.cli.generate import generate
from megaroll.cli.inspect import inspect
from megaroll.cli.route import route
from megaroll.cli.serve import serve
from megaroll.cli.speak import NOT_FOR_SPEECH, speak

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["--help", "-h"]})
for command in (generate, speak, compare, inspect, convert, serve, route):
    app.command()(with_flag_groups(command, without=NOT_FOR_SPEECH if command is speak else ()))
app.command("eval")(with_flag_groups(evaluate))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"megaroll {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fast, exact inference on Megatron checkpoints, as training wrote them."""


def main() -> NoReturn:
    console.tolerate_lost_logs()
    launch.follow_launcher()
    try:
        with console.logging_to_stderr(quiet=launch.rank() != 0):
            run = typer.main.get_command(app).main
            status = run(sys.argv[1:] or ["--help"], prog_name="megaroll", standalone_mode=False)
    except launch.RankFailure as failure:
        launch.fail(failure.report, failure.status)
    except typer.TyperException as error:
        flag = getattr(error, "option_name", "")
        message = f"No such option: {flag}; {hint}" if (hint := vllm_names.hint(flag)) else error.format_message()
        launch.fail(console.error_line(message), error.exit_code)
    except MegarollError as error:
        launch.fail(console.error_line(str(error)))
    except OSError as error:
        launch.fail(console.error_line(f"{error.filename}: {error.strerror}." if error.filename else str(error)))
    except Exception:
        launch.fail(traceback.format_exc().rstrip())  # A fault of ours: keep the evidence.
    sys.exit(status)
