"""Read the YAML files that users write, with errors that name the key and the fix."""

import difflib
import re
import reprlib
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lgmf_core.support.errors import LgmfError

MAX_FILE_BYTES = 1_000_000
MAX_NESTING_DEPTH = 30
MAX_REPORTED_ERRORS = 10


class Settings(BaseModel):
    """An immutable section of a settings file, which rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if values is None:
            return {}  # An empty file, or a section whose keys are all commented out.
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                paths = cls._get_paths_by_key()
                closest_key = difflib.get_close_matches(str(key).lower(), paths, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r}; did you mean '{paths[closest_key]}'?")
        return values

    @classmethod
    def _get_paths_by_key(cls) -> dict[str, str]:
        """Map each key, including those of nested sections, to its dotted path."""
        paths: dict[str, str] = {}
        for name, field in cls.model_fields.items():
            for field_type in (field.annotation, *get_args(field.annotation)):
                if isinstance(field_type, type) and issubclass(field_type, Settings):
                    for key, path in field_type._get_paths_by_key().items():
                        paths.setdefault(key, f"{name}.{path}")
        return paths | {name: name for name in cls.model_fields}

    @classmethod
    def from_dict(cls, values: object, source: object) -> Self:
        """Validate `values`.

        Raises:
            LgmfError: If any is invalid. The message names `source` and each invalid key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            descriptions = "; ".join(
                _describe_error(details) for details in error.errors()[:MAX_REPORTED_ERRORS]
            )
            raise LgmfError(f"{source}: {descriptions}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the YAML file at `path`.

        Raises:
            LgmfError: If the file is missing, larger than 1 MB, malformed or invalid.
        """
        if not path.is_file():
            raise LgmfError(f"{path}: no such file. Check the path.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LgmfError(f"{path}: larger than 1 MB, so not a settings file. Check the path.")
        try:
            values = yaml.load(path.read_bytes(), _StrictLoader)
        except (yaml.YAMLError, ValueError, OverflowError) as error:  # Bad escapes raise these.
            cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
            raise LgmfError(f"{path}: {cause}. Correct the YAML and save it as UTF-8.") from None
        return cls.from_dict(values, path)

    def changed(self, changes: dict[str, object], source: object = "the command line") -> Self:
        """Return a validated copy with `changes` applied.

        Args:
            changes: New values by dotted path, such as `{"training.rounds": 3}`.
            source: The origin of the changes, for error messages.
        """
        values = self.model_dump()
        for path, value in changes.items():
            *sections, key = path.split(".")
            section = values
            for name in sections:
                # Validation then reports an unknown section, or a key that is not a section.
                if not isinstance(section.get(name), dict):
                    section[name] = {}
                section = section[name]
            section[key] = value
        return self.from_dict(values, source)

    def to_yaml(self) -> str:
        """Return every setting as YAML that `read` accepts."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


class _StrictLoader(yaml.SafeLoader):
    """Rejects input that PyYAML would accept silently, or hang or crash on."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._expanded_size = 0
        self._node_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Limit the depth and expanded size, since nested aliases grow exponentially."""
        event, initial_size = self.peek_event(), self._expanded_size  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            raise yaml.YAMLError(f"line {line} is nested over {MAX_NESTING_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._expanded_size += self._node_sizes.get(
                node, MAX_FILE_BYTES
            )  # A recursive alias has no size.
        else:
            self._expanded_size += 1 + len(getattr(event, "value", ""))
            self._node_sizes[node] = self._expanded_size - initial_size
        if self._expanded_size > MAX_FILE_BYTES:
            raise yaml.YAMLError(f"the aliases up to line {line} expand to over 1 MB")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, IndexError, OverflowError:
            raise yaml.YAMLError(f"line {node.start_mark.line + 1} has an invalid number") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject duplicate keys: PyYAML keeps the last, which could undo a privacy setting."""
        seen_keys = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value in seen_keys:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats key {key.value!r}")
            seen_keys.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


# `yes`, `off` and 2024-05-01 may be labels. They stay text, and pydantic parses Boolean fields.
for tag in ("bool", "timestamp"):
    yaml.add_constructor(
        f"tag:yaml.org,2002:{tag}", yaml.SafeLoader.construct_scalar, _StrictLoader
    )


def _construct_integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """Keep 010 and 1:30 as text, not 8 and 90. They may be labels, and pydantic reads 010 as 10."""
    return int(node.value) if re.fullmatch(r"0|-?[1-9]\d*", node.value) else str(node.value)


yaml.add_constructor("tag:yaml.org,2002:int", _construct_integer, _StrictLoader)


def _describe_error(details: Any) -> str:
    location = ".".join(str(part) for part in details["loc"])
    if details["type"] == "value_error":
        cause = str(details["ctx"]["error"])
    elif details["type"] == "model_type":
        cause = "write this as lines of `key: value`"
    elif isinstance(details["input"], dict | list):
        cause = details["msg"]
    else:
        cause = f"{details['msg']}, not {reprlib.repr(details['input'])}"
    return f"{location}: {cause}" if location else cause
