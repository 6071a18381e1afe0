"""Command-line flags generated from the settings classes, with their names, help and validation."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from st_hardneg.cli.inputs import InputSettings, SearchSettings
from st_hardneg.config.sections import LoadSettings, ModelSettings, RecipeLossSettings, TrainingSettings
from st_hardneg.config.settings import MinerSettings, RefreshSettings, Settings
from st_hardneg.io.settings import ReadSettings

RAW_FLAGS = "raw"
Command = Callable[..., None]
Flags = dict[str, dict[str, Any]]  # the user's settings by section; under RAW_FLAGS, each flag's unparsed value

SECTIONS: dict[str, type[Settings]] = {
    "reading": ReadSettings,
    "search": SearchSettings,
    "data": InputSettings,
    "loading": LoadSettings,
    "model": ModelSettings,
    "miner": MinerSettings,
    "loss": RecipeLossSettings,
    "refresh": RefreshSettings,
    "training": TrainingSettings,
}
_FLAG_NAMES = {("loss", "alpha"): "loss_alpha"}  # any other name that two sections have sets both


def _build_parameter(name: str, field: FieldInfo, is_hidden: bool) -> inspect.Parameter:
    """Return the option for the setting `name`. Its value is a string for the settings class to validate, or None."""
    flag, value_type = name.replace("_", "-"), field.annotation
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    is_switch = value_type in (bool, bool | None)
    value_type = get_args(value_type)[0] if get_args(value_type)[1:] == (type(None),) else value_type
    choices = f" One of {', '.join(get_args(value_type))}." if get_origin(value_type) is Literal else ""
    option = typer.Option(
        f"--{flag}/--no-{flag}" if is_switch else f"--{flag}",
        help=f"{field.description}{choices}" + ("" if default is None or is_switch else f" Default: {default}."),
        metavar=None if is_switch else "VALUE",
        show_default=False,
        hidden=is_hidden,
    )
    annotation = Annotated[(bool if is_switch else str) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse_value(raw_value: str | bool, field: FieldInfo) -> Any:
    if isinstance(raw_value, bool):
        return raw_value
    if raw_value.lower() in ("none", "null"):
        return None
    if "," in raw_value and "tuple" in str(field.annotation):
        return [item.strip() for item in raw_value.split(",")]
    return raw_value


def add_setting_flags(*sections: str, hidden: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `flags` parameter with one option per setting of `sections`.

    The help omits the settings in `hidden`, which the command rejects with an explanation.
    """
    settings = [
        (_FLAG_NAMES.get((section, name), name), section, name, field)
        for section in sections
        for name, field in SECTIONS[section].model_fields.items()
    ]
    parameters: dict[str, inspect.Parameter] = {}
    for flag, _, _, field in settings:
        parameters.setdefault(flag, _build_parameter(flag, field, flag in hidden))

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            flags: Flags = {section: {} for section in (*sections, RAW_FLAGS)}
            for flag, section, name, field in settings:
                if arguments[flag] is not None:
                    flags[section][name] = _parse_value(arguments[flag], field)
                    flags[RAW_FLAGS][flag] = arguments[flag]
            command(flags=flags, **{name: value for name, value in arguments.items() if name not in parameters})

        declared = [value for name, value in inspect.signature(command).parameters.items() if name != "flags"]
        signature = inspect.Signature([*declared, *parameters.values()])
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        run_command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return run_command

    return decorate


def format_flags(raw_flags: dict[str, Any]) -> list[str]:
    """Return `raw_flags` as command-line arguments. A value that starts with a hyphen is joined to its flag by `=`."""
    arguments = []
    for name, value in raw_flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments += [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
    return arguments
