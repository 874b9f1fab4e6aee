"""One file for each command, which reads as its outline. No command imports another."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import getdoc, signature  # by name, since the command `inspect` takes the module's name here
from typing import Any, ParamSpec, TypeVar

from selftaught.data.display import result_html
from selftaught.errors import UserError

DATA = {  # the arguments that may be data in place of a path, with what `help()` adds to their text
    "images": " Or a list of paths, PIL images, arrays or tensors; a batch; or a DataFrame.",
    "query": " Or images as for `images`.",
    "train": " Or a DataFrame, a dict from paths to labels, a label for each of `images`, or (images, labels).",
    "test": " Or a DataFrame, a dict from paths to labels, or (images, labels).",
}
Arguments = ParamSpec("Arguments")
Given = TypeVar("Given")
Result = TypeVar("Result")


def command(options: Callable[Arguments, Given]) -> Callable[[Callable[[Given], Result]], Callable[Arguments, Result]]:
    """Turn a function of one `options` object into the public function, whose arguments are that class's fields.

    Editors see those arguments through the types here, and `help()` through the signature and docstring.
    The function also takes images and labels as data, and its result shows as a table in a notebook.
    """
    declared = {option.name: option for option in options.declared()}  # type: ignore[attr-defined]
    parameters = signature(options).parameters.values()
    plain = [parameter.replace(annotation=declared[parameter.name].annotation) for parameter in parameters]
    explained = "".join(f"\n{name}: {option.help.text}{DATA.get(name, '')}" for name, option in declared.items())

    def publish(body: Callable[[Given], Result]) -> Callable[Arguments, Result]:
        @wraps(body)
        def function(*args: Any, **kwargs: Any) -> Result:
            with _data_as_paths(signature(options).bind(*args, **kwargs).arguments) as arguments:
                result = body(options(**arguments))  # type: ignore[call-arg]
            # Set here, no command's result class need know of notebooks.
            type(result)._repr_html_ = result_html  # type: ignore[attr-defined]
            return result

        function.__signature__ = signature(body).replace(parameters=plain)  # type: ignore[attr-defined]
        function.__doc__ = f"{getdoc(body)}\n{explained}"
        return function

    return publish


@contextmanager
def _data_as_paths(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the arguments with a path in place of each that is data. An error names the argument, not that path."""
    data = [name for name in DATA if not isinstance(arguments.get(name), str | os.PathLike | None)]
    if not data:
        yield arguments
        return
    from selftaught.data import inputs  # these import torch
    from selftaught.data.formats import memory

    paths = {}
    with inputs.Arguments(arguments.get("path_column")) as written:
        for name in data:
            value = arguments[name]
            is_labels = name in ("train", "test")
            paths[name] = written.labels(value, name) if is_labels else written.images(value, own=name == "images")
        try:
            yield arguments | paths
        except UserError as error:
            message = str(error)
            for name, path in reversed(paths.items()):  # a sheet may lie in the folder of images
                message = message.replace(str(path), f"`{name}`")
            error.args = (memory.with_fix(message),)
            raise
