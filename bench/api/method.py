"""The `@bench.method` decorator and the registry that it fills."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast, get_args

from bench.api.declarations import read_builtin_declarations
from bench.api.direct_call import guard_direct_call
from bench.api.learning_rates import DefaultContext, DefaultRule
from bench.api.parameters import Count, Parameter, read_parameters
from bench.hashing.code import hash_code
from bench.hashing.origins import METHODS_PACKAGE, register_plugin_package
from bench.schema.constants import DATASET_FAMILIES, DATASET_NAMES, PROTOCOLS, TASKS
from bench.utils.errors import BenchError, make_unknown_name_error
from bench.utils.user_modules import is_user_module

State = Literal["none", "episodic", "online"]

MODEL_NEEDS = {
    "batchnorm": "BatchNorm layers",
    "norm": "BatchNorm, GroupNorm or LayerNorm layers",
    "features": "a last linear layer",
    "attention": "transformer blocks",
    "class-token": "a plain ViT's class token",
    "rotation": "a rotation head",
    "autoencoder": "an autoencoder",
    "projection": "a contrastive projection head",
    "text": "a text tower",
    "prompt": "a single prompt template with words before the class name",
}
NEEDS = MODEL_NEEDS | {"source-images": "source images", "source-statistics": "source feature statistics"}
_DATASET_SCOPES = ("large", "segmentation", *DATASET_FAMILIES, *DATASET_NAMES)
_DEFAULT_SCOPES = (
    *_DATASET_SCOPES,
    *PROTOCOLS,
    *(f"{scope} {protocol}" for scope in _DATASET_SCOPES for protocol in PROTOCOLS),
)


@dataclass(frozen=True)
class Method:
    """A registered method: its generator function, its hyperparameters and the arguments of its decorator."""

    name: str
    adapt: Callable[..., Any]
    parameters: dict[str, Parameter]
    module_name: str  # the name of the module that registered it
    needs: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ("classification",)
    recipe: str | Callable[[Mapping[str, Any]], str] = "natural"
    state: State = "online"
    paper: str = ""
    batch_size: int | None = None
    min_batch_size: int = 1
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    one_core: bool = False
    frozen: bool = False
    input_transform: Callable[..., Any] | None = None
    file: str | None = None  # the file of that module

    @property
    def source_filename(self) -> str | None:
        """The file name that tracebacks show for the frames of `adapt`."""
        return getattr(getattr(inspect.unwrap(self.adapt), "__code__", None), "co_filename", None)

    def get_defaults(self, scopes: Iterable[str]) -> dict[str, Any]:
        """Return the defaults that replace those of the signature in `scopes`. A later scope takes precedence."""
        return {name: value for scope in scopes for name, value in self.defaults.get(scope, {}).items()}

    def resolve_defaults(self, context: DefaultContext) -> dict[str, Any]:
        """Return every hyperparameter's default in `context`: that of its scopes, after the annotation's rule."""
        scope_defaults, defaults = self.get_defaults(context.scopes), {}
        for name, parameter in self.parameters.items():
            defaults[name] = scope_defaults.get(name, parameter.default)
            for marker in get_args(parameter.annotation):
                if isinstance(marker, DefaultRule):
                    defaults[name] = marker.apply(defaults[name], context)
        return defaults

    def parse_parameter(self, name: str, raw_value: Any) -> Any:
        """Return `raw_value` as a validated value of the hyperparameter `name`."""
        if name not in self.parameters:
            raise make_unknown_name_error(f"parameter of {self.name}", name, self.parameters)
        return self.parameters[name].parse(raw_value)

    def get_recipe(self, parameters: Mapping[str, Any]) -> str:
        """Return the name of the training recipe that the method needs with these hyperparameters."""
        return self.recipe(parameters) if callable(self.recipe) else self.recipe

    def split_parameters(self, parameters: Mapping[str, Any]) -> list[tuple[Method, dict[str, Any]]]:
        """Return each registered method that this one consists of, with its share of `parameters`."""
        return [(self, dict(parameters))]

    def list_source_needs(self, parameters: Mapping[str, Any]) -> list[str]:
        """Return the needs for source data. With the hyperparameter `source_images=0`, a method reads no images."""
        needs = (
            need
            for part, values in self.split_parameters(parameters)
            for need in part.needs
            if need.startswith("source-") and (need, values.get("source_images")) != ("source-images", 0)
        )
        return list(dict.fromkeys(needs))

    def prepare_stream(self, stream: Any, parameters: Mapping[str, Any]) -> None:
        """Set up `stream` before the method starts. Only a composed method does anything."""

    def compute_code_hash(self) -> str:
        """Hash the method's code and the declarations that decide how the harness runs it.

        The other declarations take effect through the weights, batch size and hyperparameters, which are in the key.
        """
        return hash_code(self.adapt, self.state, self.needs, self.one_core, self.frozen, include_patches=True)


METHODS: dict[str, Method] = {}
_METHOD_ATTRIBUTE = "__bench_method__"


def method[Adapt: Callable[..., Any]](
    name: str,
    *,
    needs: Iterable[str] = (),
    tasks: Iterable[str] = ("classification",),
    recipe: str | Callable[[Mapping[str, Any]], str] = "natural",
    state: State = "online",
    paper: str = "",
    batch_size: int | None = None,
    min_batch_size: int = 1,
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
    one_core: bool = False,
    frozen: bool = False,
    input_transform: Callable[..., Any] | None = None,
) -> Callable[[Adapt], Adapt]:
    """Register `adapt(model, stream, **hyperparameters)`, a generator that yields one prediction per batch.

    Args:
        name: The method's name in `--methods`.
        needs: What the model or the stream must provide; see `NEEDS`.
        tasks: The supported tasks. On any other task the method is n/a. In "segmentation", logits have the shape
            (images, classes, height, width).
        recipe: How an architecture is trained for this method, or a function from the hyperparameters to that name.
        state: "none" never adapts, "episodic" adapts to each image alone, and "online" lets images affect each other.
        paper: The citation that `bench list` prints.
        batch_size: The default batch size. None selects the dataset's, which the built-in online methods share.
        min_batch_size: The batch size below which the method is n/a.
        defaults: Hyperparameters, `batch_size` and `epochs` by scope: "large" images (over 64 pixels) or
            "segmentation", a dataset family, a dataset such as "imagenet-a", a protocol, or a pair such as
            "cifar10 multi-pass". A later scope in this list takes precedence.
        one_core: Whether, on a CPU and with a small model, several instances may run at once on one thread each: on
            shards of a batch, or for an "online" method on several cells. The instances must share no state, and must
            take random numbers from `stream.draws` only.
        frozen: Whether the method leaves its model unchanged and runs no other. On a CPU, the cells of a sweep then
            share the model's outputs for the stream's batches.
        input_transform: For a method that preprocesses images, a function from the stream and some of the
            hyperparameters to the function that maps a batch. `NAME+OTHER` then runs any method on its output.

    Returns:
        A decorator that registers the function. Its result can be called from another method, or passed to
        `bench.adapt` and `bench.run`.
    """
    if not isinstance(name, str):
        raise BenchError('A method needs a name: write @bench.method("my-method").')
    if not re.fullmatch(r"[^\s,]+", name):
        raise BenchError(f"A method's name holds no spaces or commas, and is not empty: rename '{name}'.")
    needs, tasks = _validate_names(NEEDS, needs, f"need of {name}"), _validate_names(TASKS, tasks, f"task of {name}")
    _validate_names(get_args(State), [state], f"state of {name}")
    caller_globals = sys._getframe(1).f_globals

    def register(adapt: Adapt) -> Adapt:
        if inner_method := _get_declared_method(adapt):  # one function may have several decorators
            adapt = cast("Adapt", inner_method.adapt)
        parameters = read_parameters(name, adapt)
        size_parameter = Parameter(f"The batch size of {name}", 1, Count)
        settings = {"batch_size": size_parameter, "epochs": Parameter(f"The epochs of {name}", 1, Count)}
        entry = Method(
            name=name,
            adapt=adapt,
            parameters=parameters,
            needs=needs,
            tasks=tasks,
            recipe=recipe,
            state=state,
            paper=paper,
            batch_size=None if batch_size is None else size_parameter.parse(batch_size),
            min_batch_size=size_parameter.parse(min_batch_size),
            defaults=_parse_defaults(name, defaults or {}, settings | parameters),
            one_core=one_core,
            frozen=frozen,
            input_transform=input_transform,
            module_name=caller_globals.get("__name__", ""),
            file=caller_globals.get("__file__"),
        )
        _check_name_is_free(entry)
        register_plugin_package(entry.module_name)
        METHODS[name] = entry
        guarded = guard_direct_call(name, adapt)
        vars(guarded)[_METHOD_ATTRIBUTE] = entry
        return cast("Adapt", guarded)

    return register


def _get_declared_method(function: Callable[..., Any]) -> Method | None:
    """Return the method of a function that `method` has returned. `functools.wraps` also copies the attribute."""
    entry = getattr(function, _METHOD_ATTRIBUTE, None)
    return entry if entry and entry.adapt is getattr(function, "__wrapped__", None) else None


def resolve_function(function: Callable[..., Any]) -> Method:
    """Return the method of `function`. One without `@bench.method` has its own name and the default declarations."""
    if entry := _get_declared_method(function):
        return entry
    if not (inspect.isfunction(function) and function.__name__.isidentifier()):
        raise BenchError(f"A method is a name, or a function that is defined with `def`, but got {function!r:.60}.")
    name, module_name = function.__name__, function.__module__
    if name in read_builtin_declarations():
        raise _make_builtin_name_error(name)
    return Method(name=name, adapt=function, parameters=read_parameters(name, function), module_name=module_name)


def _validate_names(valid_names: Collection[str], raw_names: Iterable[str], description: str) -> tuple[str, ...]:
    names = (raw_names,) if isinstance(raw_names, str) else tuple(raw_names)
    for name in names:
        if name not in valid_names:
            raise make_unknown_name_error(description, name, valid_names)
    return names


def _parse_defaults(
    method_name: str, defaults: Mapping[str, Mapping[str, Any]], parameters: dict[str, Parameter]
) -> dict[str, dict[str, Any]]:
    for scope, values in defaults.items():
        if not isinstance(values, Mapping):
            raise BenchError(
                f'The defaults of {method_name} go by dataset, as in {{"cifar10": {{"{scope}": {values!r}}}}}.'
            )
        if scope not in _DEFAULT_SCOPES:
            raise make_unknown_name_error(
                f"kind of dataset in the defaults of {method_name}", scope, _DATASET_SCOPES + PROTOCOLS
            )
        _validate_names(parameters, values, f"parameter of {method_name}")
    return {
        scope: {name: parameters[name].parse(value) for name, value in values.items()}
        for scope, values in defaults.items()
    }


def _make_builtin_name_error(name: str) -> BenchError:
    return BenchError(f"A built-in method named '{name}' exists already. Give yours another name.")


def _check_name_is_free(entry: Method) -> None:
    if not entry.module_name.startswith(f"{METHODS_PACKAGE}.") and entry.name in read_builtin_declarations():
        raise _make_builtin_name_error(entry.name)
    if not (existing := METHODS.get(entry.name)):
        return
    if existing.module_name == entry.module_name:
        # A notebook defines its method again with each edit. In a plugin it is a copy that was not renamed.
        is_redefinition = not is_user_module(entry.module_name)
    else:  # one plugin may import another
        is_redefinition = bool(
            existing.file and entry.file and Path(existing.file).resolve() == Path(entry.file).resolve()
        )
    if not is_redefinition:
        location = existing.file or existing.module_name
        raise BenchError(f"A method named '{entry.name}' exists already, in {location}. Give yours another name.")
