"""The flags of each command, built from its options, and the call of the function of the same name."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

import selftaught
from selftaught.commands.options import COMMANDS
from selftaught.errors import needing_memory
from selftaught.launchers import launched
from selftaught.runs.options import Option, Options

JSON = Annotated[bool, typer.Option("--json", help="Print one JSON object; all else goes to standard error.")]
# A flag takes one value, so the further ones in `--against A B` arrive as hidden arguments.
FURTHER = Annotated[list[str] | None, typer.Argument(metavar="MODEL", hidden=True)]

app = typer.Typer(
    help="Learn from unlabelled images, see whether it helped, and get a model that loads anywhere. "
    "Start with `selftaught demo`. Then use `fit` if you have a few labels, `label` if you could make some, and "
    "`pretrain` if you want embeddings.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts in a third of the time
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _callback(options: type[Options]) -> Callable[..., None]:
    """Make the function that typer reads one command's flags from, and then calls."""
    parameters = [_parameter(option) for option in options.declared()]
    parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=JSON))
    if hasattr(options, "against"):
        parameters.append(Parameter("further", Parameter.KEYWORD_ONLY, default=None, annotation=FURTHER))

    def callback(**arguments: Any) -> None:
        as_json = arguments.pop("as_json")
        if further := arguments.pop("further", None):
            arguments["against"] = [*(arguments["against"] or ()), *further]
        _run(options.command(), arguments, as_json)

    callback.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return callback


def _parameter(option: Option) -> Parameter:
    help = option.help
    text = help.text + " Can be repeated." * (help.repeated and not help.metavar.endswith("..."))
    if help.positional:
        flag = typer.Argument(metavar=help.metavar, help=text)
    else:
        flag = typer.Option(*filter(None, (option.flag, help.short)), metavar=help.metavar or None, help=text)
    kind = list[str] if help.repeated else option.text_type
    default = Parameter.empty if option.default is dataclasses.MISSING else option.default
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _run(name: str, arguments: dict[str, Any], as_json: bool) -> None:
    from selftaught.cli import show

    try:
        with needing_memory(), _only_to_stderr():
            result = getattr(selftaught, name)(**arguments)
    except (selftaught.UserError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt as stop:
        typer.echo(f"Stopped. {stop}", err=True)
        raise typer.Exit(130) from None
    if (place := launched()) and place.rank and arguments.get("processes", 1) != 1:
        return  # the first process speaks for all
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result)))
    else:
        getattr(show, name)(result)


@contextlib.contextmanager
def _only_to_stderr() -> Iterator[None]:
    """Redirect whatever a library prints. Compiled code, such as Gloo, writes to the descriptor itself."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


for _options in COMMANDS:
    app.command(_options.command(), help=_options.__doc__)(_callback(_options))
