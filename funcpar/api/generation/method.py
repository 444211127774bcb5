"""`ShardedGenerate`: stands in for the `generate` of one of transformers' models in a sharded module."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.cache_utils import Cache

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.pytree import tree_leaves
from funcpar.api.generation.decoder import Decoder
from funcpar.api.generation.held import release
from funcpar.api.generation.lockstep import SharedStop, generating_together, require_same_prompts
from funcpar.api.generation.steps import Steps
from funcpar.api.module_function import ModuleSharding, following_class
from funcpar.api.values import gather
from funcpar.capture import is_capturing
from funcpar.errors import ArgumentError, CaptureError
from funcpar.runtime import is_dtensor

_CACHES_THAT_ONLY_SAVE_TIME = ("static", "sliding_window", "hybrid", "hybrid_chunked")
"""The values of `cache_implementation` that ask for what a sharded module's cache does anyway."""


class ShardedGenerate:
    """Runs the model's own `generate` on every rank, with its calls of the model as sharded steps."""

    def __init__(self, model: Any, generate: Callable[..., Any], sharding: ModuleSharding) -> None:
        if isinstance(generate, ShardedGenerate):  # the model was part of another sharded module before
            generate = generate._generate
        functools.update_wrapper(self, generate, updated=())
        self._model = model
        self._generate: Callable[..., Any] = generate
        self._sharding = sharding
        self._steps: dict[nn.Module, tuple[Any, Steps]] = {}
        """For the model and its encoder, the `forward` that was set on it, if any, and the steps for that."""
        self._is_running = False

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            raise CaptureError(
                "generate() cannot be called inside a sharded function or a sharded module's forward, since "
                "its loop branches on the tokens. Call it first, and pass the tokens in."
            )
        generate = following_class(self._model, "generate", self._generate)
        if self._is_running:  # some decoding methods call it again
            return generate(*args, **kwargs)
        mesh = self._sharding.mesh
        with generating_together(mesh):
            if kwargs.get("cache_implementation") == "paged":
                raise ArgumentError(
                    "generate() on a sharded module has no continuous batching. Leave cache_implementation "
                    "unset."
                )
            require_same_prompts(dict(zip(inspect.signature(generate).parameters, args)) | kwargs, mesh)
            args = tuple(map(_whole, args))
            kwargs = {keyword: _whole(argument) for keyword, argument in kwargs.items()}
            with self._running():
                result = generate(*args, **kwargs)
            for leaf in tree_leaves((kwargs, result)):
                if isinstance(leaf, Cache):
                    release(leaf)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedGenerate":
        return ShardedGenerate(*copy.deepcopy((self._model, self._generate, self._sharding), memo))

    def __reduce__(self) -> Any:
        """A model that is pickled apart from the sharded module gets its own `generate` back."""
        return self._generate.__reduce__()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Replaces, for the block, those of the model's methods through which the loop reaches the mesh."""
        model, mesh = self._model, self._sharding.mesh
        decoder = Decoder(model, self._steps_of(model), mesh)
        get_criteria, prepare_cache = model._get_stopping_criteria, model._prepare_cache_for_generation

        def get_shared_criteria(*args: Any, **kwargs: Any) -> SharedStop:
            decoder.stop = SharedStop(get_criteria(*args, **kwargs), mesh)
            return decoder.stop

        def prepare_dynamic_cache(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
            if generation_config.cache_implementation in _CACHES_THAT_ONLY_SAVE_TIME:
                generation_config.cache_implementation = None  # this is the call's own copy
            return prepare_cache(generation_config, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_setting(self, "_is_running", True))
            # transformers has no public way to see the criteria and options that it has put together.
            stack.enter_context(_setting(model, "_get_stopping_criteria", get_shared_criteria))
            stack.enter_context(_setting(model, "_prepare_cache_for_generation", prepare_dynamic_cache))
            stack.enter_context(_replacing_forward(model, decoder))
            if model.config.is_encoder_decoder:
                encode = self._steps_of(model.get_encoder()).without_cache
                stack.enter_context(
                    _replacing_forward(
                        model.get_encoder(), lambda *args, **kwargs: gather(encode(args, kwargs))
                    )
                )
            yield

    def _steps_of(self, module: nn.Module) -> Steps:
        """The steps for the module's present `forward`. They keep their plans from call to call."""
        set_forward = vars(module).get("forward")
        if module not in self._steps or self._steps[module][0] is not set_forward:
            is_sharded = set_forward is self._sharding.sharded_forward
            forward = self._sharding.plain_forward if is_sharded else module.forward
            steps = Steps(following_class(module, "forward", forward), self._sharding)
            self._steps[module] = set_forward, steps
        return self._steps[module][1]


def _whole(argument: Any) -> Any:
    """An argument with its DTensors gathered, such as a batch from `from_local`. Any other stays itself."""
    return gather(argument) if any(map(is_dtensor, tree_leaves(argument))) else argument


def _replacing_forward(module: nn.Module, run: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Has calls of the module go to `run`, except those from within a step that is being captured."""
    forward = module.forward

    @functools.wraps(forward, updated=())  # the loop reads the signature
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (forward if is_capturing() else run)(*args, **kwargs)

    return _setting(module, "forward", replacement)


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an object an attribute of its own for the block."""
    attributes = vars(owner)
    had_own, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_own:
            attributes[name] = before
        else:
            del attributes[name]
