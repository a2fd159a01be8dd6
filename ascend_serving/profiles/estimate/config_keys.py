"""A model's config, in which each family has its own name for the same size."""

from typing import Any

from ascend_serving.errors import UserError

_LARGEST = 1 << 31


class Keys:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def get(self, *names: str) -> Any:
        """The first of these that is set, to something other than zero."""
        return next((value for name in names if (value := self._config.get(name))), None)

    def size(self, *names: str, default: int | None = None) -> int:
        if (value := self.get(*names)) is None:
            if default is not None:
                return default
            raise UserError(
                f"The model's config has no {names[0]}, so its layout is not one that can be "
                "estimated. Serve it, and fit a profile with --url."
            )
        if type(value) is not int or not 0 < value < _LARGEST:
            raise UserError(
                f"The model's {names[0]} is {str(value)[:40]}, and an estimate needs one positive "
                "whole number. Mend its config, or serve it and fit a profile with --url."
            )
        return value

    def of_layer(self, index: int, *names: str) -> Any:
        """This layer's entry in a list with one for each, or None."""
        values = self.get(*names)
        return values[index] if isinstance(values, list | str) and index < len(values) else None

    def section(self, *names: str) -> "Keys | None":
        return Keys(value) if isinstance(value := self.get(*names), dict) else None
