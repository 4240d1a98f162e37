"""Serialise records that hold arrays, and versioned JSON files. Nothing is ever pickled."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from safetensors import SafetensorError

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import write_atomically

ARRAY_KEY = "$array"
FIELDS_KEY = "$fields"
MAX_FILE_BYTES = 10_000_000
STORED_BY_ALIAS = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)


def _validate_array(value: Any, _: ValidatorFunctionWrapHandler) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"the array has dtype {array.dtype}; expected numbers")
    return array


Array = Annotated[InstanceOf[np.ndarray], WrapValidator(_validate_array)]


def added_field[Value](default: Value) -> Value:
    """Declare a field that earlier releases lack. It is not serialised while it has its default.

    Plans and consents are identified by a hash of their settings, which must survive an upgrade.
    """
    return Field(default, exclude_if=lambda value: value == default)


class Record(BaseModel):
    """Named, validated fields. Arrays travel as safetensors and everything else as JSON.

    A field is stored under its `alias`, if it has one, so a rename need not change a format.
    """

    model_config = STORED_BY_ALIAS | ConfigDict(frozen=True)

    def split_arrays(self) -> tuple[str, dict[str, NDArray[Any]]]:
        """Return the fields as JSON, and the arrays that it refers to by their paths."""
        arrays: dict[str, NDArray[Any]] = {}
        return json.dumps(_extract_arrays(self, "", arrays)), arrays

    @classmethod
    def from_parts(cls, fields: str | bytes, arrays: dict[str, NDArray[Any]]) -> Self:
        """Invert `split_arrays`."""

        def restore_array(node: dict[str, Any]) -> Any:
            return arrays[node[ARRAY_KEY]] if ARRAY_KEY in node else node

        return cls.model_validate(json.loads(fields, object_hook=restore_array))

    def to_bytes(self) -> bytes:
        fields, arrays = self.split_arrays()
        return safetensors.numpy.save(arrays | {FIELDS_KEY: np.frombuffer(fields.encode(), "u1")})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Invert `to_bytes`. Malformed content raises ValueError."""
        try:
            arrays = safetensors.numpy.load(content)
            return cls.from_parts(arrays.pop(FIELDS_KEY).tobytes(), arrays)
        except (SafetensorError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"not a {cls.__name__} record") from error


def _extract_arrays(value: Any, path: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """Move arrays into `arrays`. A recursive closure would keep them alive in a cycle."""
    if isinstance(value, np.ndarray):
        arrays[path[1:]] = np.asarray(value, order="C")
        return {ARRAY_KEY: path[1:]}
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        value = {
            field.alias or name: getattr(value, name)
            for name, field in fields
            if not (field.exclude_if and field.exclude_if(getattr(value, name)))
        }
    if isinstance(value, dict):
        return {key: _extract_arrays(item, f"{path}.{key}", arrays) for key, item in value.items()}
    if isinstance(value, list | tuple) and set(map(type, value)) != {str}:
        return [
            _extract_arrays(item, f"{path}.{index}", arrays) for index, item in enumerate(value)
        ]
    return value


class StoredFile(BaseModel):
    """A versioned, owner-only JSON file. `description` and `remedy` complete its errors."""

    model_config = STORED_BY_ALIAS

    description: ClassVar[str]
    remedy: ClassVar[str] = "Restore it from a backup."

    version: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise LgmfError(f"{path}: no such file. Check the path.")
        try:
            with path.open("rb") as file:
                return cls.model_validate_json(file.read(MAX_FILE_BYTES))
        except ValidationError as error:
            if any(problem["loc"] == ("version",) for problem in error.errors()):
                raise LgmfError(
                    f"{path}: written by another version of LGMF. Install that version."
                ) from None
            raise LgmfError(f"{path}: not {cls.description}, or damaged. {cls.remedy}") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2).encode() + b"\n", private=True)
