"""A model's config, as `initialize` reads it and `auto_complete_config` adds to it."""

import json
from typing import Any

Config = dict[str, Any]


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config, "input", name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _named(config: Config, side: str, name: str) -> Config | None:
    return next((each for each in config.get(side, []) if each["name"] == name), None)


class ModelConfig:
    """Each method raises a ValueError rather than contradict config.pbtxt."""

    def __init__(self, model_config: str) -> None:
        always: Config = {"max_batch_size": 0, "input": [], "output": []}
        self._model_config: Config = always | json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < (written := self._model_config["max_batch_size"]):
            raise _conflict("max_batch_size", written, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in "sequence_batching", "ensemble_scheduling":
            if other in self._model_config:
                raise _conflict("the scheduler", other, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Config) -> None:
        self._add("input", input, "optional")

    def add_output(self, output: Config) -> None:
        self._add("output", output)

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        _check_keys("the transaction policy", transaction_policy_dict, (), ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge("the transaction policy", policy, transaction_policy_dict)

    def _add(self, side: str, tensor: Config, *optional: str) -> None:
        what = f"{side} {tensor.get('name', '')!r}"
        _check_keys(what, tensor, ("name", "data_type", "dims"), optional)
        tensor = tensor | {"dims": list(tensor["dims"])}
        if written := _named(self._model_config, side, tensor["name"]):
            _merge(what, written, tensor)
        else:
            self._model_config[side].append(tensor)


def _check_keys(what: str, given: Config, needed: tuple[str, ...], may: tuple[str, ...]) -> None:
    for key in given.keys() - {*needed, *may}:
        raise ValueError(f"{what} has the key {key!r}: use only {', '.join(needed + may)}")
    for key in needed:
        if key not in given:
            raise ValueError(f"{what} lacks the key {key!r}: add it")


def _merge(what: str, written: Config, given: Config) -> None:
    for key, value in given.items():
        if written.get(key) not in (None, [], "TYPE_INVALID", value):
            raise _conflict(f"{key} of {what}", written[key], value)
    written.update(given)


def _conflict(what: str, written: object, given: object) -> ValueError:
    return ValueError(f"auto_complete_config sets {what} to {given}, but the config says {written}")
