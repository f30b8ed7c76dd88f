"""Settings that are read from files, in which a wrong key or value is an error that names it."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Count = Annotated[int, Field(ge=1, le=10**9)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            # As JSON, whose strict rules take lists for tuples and nothing else for anything.
            return cls.model_validate_json(json.dumps(values, default=repr), strict=True)
        except ValidationError as errors:
            error = errors.errors()[0]
        name = ".".join(str(part) for part in error["loc"])
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise ValueError(f"unknown setting {name}")
        if error["type"] == "value_error":
            raise ValueError(error["msg"].removeprefix("Value error, "))
        given = "" if error["type"] == "missing" else f" is {error['input']!r}"
        raise ValueError(f"{name}{given}: {error['msg'].lower()}")
