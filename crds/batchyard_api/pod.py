"""The parts of a pod that a model's owner may set, in Kubernetes' own spellings."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from batchyard_api import GROUP, quantities
from batchyard_api.fields import (
    OBJECT_NAME,
    ObjectName,
    Quantity,
    Refusal,
    Section,
    Size,
    accepted_by,
    between,
    matching,
    one_of,
)
from batchyard_api.problems import show

_NAME_PART = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_NAME_RULE = "at most 63 letters, digits, -, _ and ., starting and ending with a letter or digit"
_OWN_LABELS = ("app.kubernetes.io/managed-by", "pod-template-hash")
_DOWNWARD_FIELD = (
    r"metadata\.(name|namespace|uid|(labels|annotations)\['[^']+'\])"
    r"|spec\.(nodeName|serviceAccountName)|status\.(host|pod)IPs?"
)


def _key(key: str) -> None:
    prefix, slash, name = key.rpartition("/")
    if not re.fullmatch(_NAME_PART, name) or (slash and not OBJECT_NAME.fullmatch(prefix)):
        raise Refusal(
            "a key such as team or example.com/team", f"after any prefix, use {_NAME_RULE}"
        )


def _annotation_key(key: str) -> None:
    # Kubernetes checks an annotation's key, unlike a label's, in lower case.
    _key(key.lower())


def _users_key(key: str) -> None:
    # Services select pods by batchyard's labels: whoever sets them takes a model's traffic.
    if f".{key.lower().partition('/')[0]}".endswith(f".{GROUP}") or key in _OWN_LABELS:
        raise Refusal("a key that batchyard and Kubernetes do not set", "use a key of your own")


def _downward_field(path: str) -> None:
    if not re.fullmatch(_DOWNWARD_FIELD, path):
        raise Refusal("a field of the downward API", "use one such as metadata.name")
    field, _, key = path.removesuffix("']").partition("['")
    if key:
        (_key if field == "metadata.labels" else _annotation_key)(key)


def _room(size: str) -> None:
    if quantities.amount(size) < 2**20:
        bare = re.fullmatch(r"[0-9.]+", size)
        fix = f"did you mean {show(size + 'Mi')}? A number with no unit is bytes"
        raise Refusal("at least 1Mi", fix if bare else "write a size such as 512Mi or 2Gi")


def _variable(name: str) -> None:
    if not re.fullmatch(r"[-._A-Za-z][-._A-Za-z0-9]*", name):
        raise Refusal("a variable's name", "use letters, digits, _, - and ., with no digit first")
    if name == "NVIDIA_VISIBLE_DEVICES":
        fix = "remove it and set spec.gpu: this variable reaches GPUs that the pod was not given"
        raise Refusal("a variable that does not choose GPUs", fix)


def _gpu_resource(name: str) -> None:
    _key(name)
    if "/" not in name or "kubernetes.io/" in name or name.startswith("requests."):
        raise Refusal(
            "a device plugin's resource", "write nvidia.com/gpu or nvidia.com/mig-1g.10gb"
        )


Key = Annotated[str, accepted_by(_key)]
UsersKey = Annotated[Key, accepted_by(_users_key)]
AnnotationKey = Annotated[str, accepted_by(_annotation_key)]
UsersAnnotationKey = Annotated[AnnotationKey, accepted_by(_users_key)]
Room = Annotated[Size, accepted_by(_room)]
LabelValue = Annotated[str, matching(f"({_NAME_PART})?", "a label's value", f"use {_NAME_RULE}")]


class Gpu(Section):
    count: Annotated[int, between(1, 64, "to run on the CPU, remove gpu")] = Field(
        1, description="GPUs for each pod. The model's instances are spread over them."
    )
    resource: Annotated[str, accepted_by(_gpu_resource)] = Field(
        "nvidia.com/gpu", description="The resource to ask the node for. MIG names work."
    )


class Amounts(Section):
    cpu: Quantity | None = Field(None, description="Cores, such as 2 or 500m.")
    memory: Room | None = Field(None, description="Memory, such as 2Gi.")
    ephemeral_storage: Room | None = Field(
        None, alias="ephemeral-storage", description="Local disk, which holds downloaded models."
    )


class Resources(Section):
    requests: Amounts = Field(default_factory=Amounts, description="What is set aside for a pod.")
    limits: Amounts = Field(
        default_factory=Amounts,
        description="The most that a pod may use. Compute threads follow the CPU limit.",
    )


class KeySelector(Section):
    name: ObjectName = Field(description="The object's name.")
    key: Annotated[
        str, matching(r"[-._A-Za-z0-9]{1,253}", "a data key", "use letters, digits, -, _ and .")
    ] = Field(description="The key in its data.")
    optional: bool = Field(False, description="Whether the pod may start without it.")


class FieldSelector(Section):
    field_path: Annotated[str, accepted_by(_downward_field)] = Field(
        description="The pod's field, such as metadata.name."
    )
    api_version: Annotated[str, one_of(["v1"])] = Field("v1", description="The pod's API version.")


class ValueFrom(Section):
    secret_key_ref: KeySelector | None = Field(None, description="A key of a Secret.")
    config_map_key_ref: KeySelector | None = Field(None, description="A key of a ConfigMap.")
    field_ref: FieldSelector | None = Field(None, description="A field of the pod.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise Refusal("one of secretKeyRef, configMapKeyRef and fieldRef", "give exactly one")
        return self


class EnvVar(Section):
    name: Annotated[str, accepted_by(_variable)] = Field(description="The variable's name.")
    value: str | None = Field(None, description="Its value.")
    value_from: ValueFrom | None = Field(None, description="Where its value comes from.")

    @model_validator(mode="after")
    def _one_value(self) -> Self:
        if self.value and self.value_from:
            raise Refusal("one of them", "remove value or valueFrom", "both value and valueFrom")
        return self


class Toleration(Section):
    key: Key | None = Field(None, description="The taint's key. Leave it out to match every key.")
    operator: Annotated[str, one_of(["Equal", "Exists"])] = Field(
        "Equal", description="Equal or Exists."
    )
    value: LabelValue | None = Field(None, description="The taint's value, with Equal.")
    effect: Annotated[str, one_of(["NoSchedule", "PreferNoSchedule", "NoExecute"])] | None = Field(
        None, description="The effect to tolerate. Leave it out to match every effect."
    )
    toleration_seconds: Annotated[int, between(0, 2**31 - 1)] | None = Field(
        None, description="How long the pod stays on a node with a NoExecute taint."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise Refusal("no value with operator Exists", "remove value, or use Equal")
        if self.operator == "Equal" and not self.key:
            raise Refusal("a key with operator Equal", "add key, or use Exists")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            raise Refusal(
                "effect NoExecute with tolerationSeconds", "set it, or remove the seconds"
            )
        return self


class Reference(Section):
    name: ObjectName = Field(description="The Secret's name.")


class Pod(Section):
    labels: dict[UsersKey, LabelValue] = Field({}, description="Labels for the pods.")
    annotations: dict[UsersAnnotationKey, str] = Field({}, description="Annotations for the pods.")
    env: list[EnvVar] = Field([], description="Environment variables for the server.")
    node_selector: dict[Key, LabelValue] = Field({}, description="Labels that a node must have.")
    tolerations: list[Toleration] = Field([], description="Taints that the pods tolerate.")
    priority_class_name: ObjectName | None = Field(None, description="The pods' PriorityClass.")
    runtime_class_name: ObjectName | None = Field(None, description="The pods' RuntimeClass.")
    service_account_name: ObjectName | None = Field(None, description="The pods' ServiceAccount.")
    image: Annotated[str, matching(r"[!-~]+", "an image's name", "remove the spaces")] | None = (
        Field(None, description="An image built on batchyard's, to run instead of the chart's.")
    )
    image_pull_secrets: list[Reference] = Field([], description="Secrets for pulling the image.")
