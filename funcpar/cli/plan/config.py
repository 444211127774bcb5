"""Finds a model's `config.json`, on disk or on the hub, and reads it without running any code of its own."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from funcpar.cli.plan.causes import cause_of
from funcpar.core.files import reading
from funcpar.errors import FileError, MissingFileError

_FILE_NAME = "config.json"
_MOST_BYTES = 16 << 20
"""A larger file is something else, such as the weights."""


def read_config(model: str) -> Any:
    """Returns transformers' config for a hub name, a folder with a `config.json`, or that file."""
    path = _local_file(model) or _download(model)
    model_type = _model_type_in(path)
    if model_type not in transformers.CONFIG_MAPPING:
        raise FileError(
            f"transformers {transformers.__version__} has no model type {model_type!r}, and this command "
            f"runs no remote code: upgrade transformers, or plan {model} in Python with funcpar.shard."
        )
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # each model checks its fields in its own way
        raise FileError(f"transformers refuses {path} ({cause_of(error)}): mend the file.") from error


def _local_file(model: str) -> Path | None:
    """Returns the config's path, or None if `model` is to be taken for a hub name."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if not os.path.exists(path / _FILE_NAME):
            raise MissingFileError(
                f"The folder {path} has no {_FILE_NAME}: name the folder that save_pretrained wrote for the "
                "whole model."
            )
        return path / _FILE_NAME
    if os.path.exists(path):
        return path
    if model.startswith((".", "/", "~")) or model.endswith(".json"):
        raise MissingFileError(f"There is no file or folder {model}: check the path.")
    return None


def _download(name: str) -> Path:
    """Fetches the config alone, into the hub's usual cache."""
    instead = f"or pass a folder with its {_FILE_NAME}"
    try:
        return Path(huggingface_hub.hf_hub_download(name, _FILE_NAME))
    except hub_errors.HFValidationError:
        message = f"{name!r} is neither a folder nor a hub name: write one as in openai-community/gpt2."
    except hub_errors.GatedRepoError:
        message = f"{name} is gated: accept its terms on the hub and run `hf auth login`, {instead}."
    except hub_errors.RepositoryNotFoundError:
        message = (
            f"There is no folder {name}, and the hub shows no such model: check the spelling, or run "
            "`hf auth login` if it is private."
        )
    except hub_errors.RemoteEntryNotFoundError:
        message = f"The hub has no {_FILE_NAME} for {name}: name a model in transformers' format."
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        cause = error.__cause__ or error
        response = getattr(cause, "response", None)
        reason = cause_of(cause) if response is None else f"status {response.status_code}"
        message = (
            f"There is no folder {name}, and the hub did not give its config ({reason}): check the name and "
            f"the connection, {instead}."
        )
    raise FileError(message)


def _model_type_in(path: Path) -> str:
    with reading(path, "config") as file:
        data = file.read(_MOST_BYTES)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"{path} is not JSON ({cause_of(error)}): mend it, or name the model's {_FILE_NAME}."
        ) from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise FileError(f'{path} has no "model_type": name the {_FILE_NAME} of a transformers model.')
    return fields["model_type"]
