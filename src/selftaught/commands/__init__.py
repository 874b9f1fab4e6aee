"""One file for each command, which reads as its outline. No command imports another."""

from collections.abc import Callable
from functools import wraps
from inspect import getdoc, signature  # by name, since the command `inspect` takes the module's name here
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Given = TypeVar("Given")
Result = TypeVar("Result")


def command(options: Callable[Arguments, Given]) -> Callable[[Callable[[Given], Result]], Callable[Arguments, Result]]:
    """Turn a function of one `options` object into the public function, whose arguments are that class's fields.

    Editors see those arguments through the types here, and `help()` through the signature and docstring.
    """
    declared = {option.name: option for option in options.declared()}  # type: ignore[attr-defined]
    parameters = signature(options).parameters.values()
    plain = [parameter.replace(annotation=declared[parameter.name].annotation) for parameter in parameters]
    explained = "".join(f"\n{name}: {option.help.text}" for name, option in declared.items())

    def publish(body: Callable[[Given], Result]) -> Callable[Arguments, Result]:
        @wraps(body)
        def function(*args: Any, **kwargs: Any) -> Result:
            return body(options(*args, **kwargs))

        function.__signature__ = signature(body).replace(parameters=plain)  # type: ignore[attr-defined]
        function.__doc__ = f"{getdoc(body)}\n{explained}"
        return function

    return publish
