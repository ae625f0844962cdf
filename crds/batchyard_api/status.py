"""What the operator reports about an InferenceModel."""

from pydantic import Field

from batchyard_api.fields import Section

READY = "Ready"
RECONCILING = "Reconciling"
STALLED = "Stalled"


class Condition(Section):
    type: str = Field(description=f"{READY}, {RECONCILING} or {STALLED}.")
    status: str = Field(description="True or False.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, and what to do about it.")
    last_transition_time: str = Field(description="When status last changed.")
    observed_generation: int | None = Field(None, description="The generation that it is about.")


class Status(Section):
    # Tools that follow kstatus take an object without a status for a finished one.
    observed_generation: int = Field(-1, description="The generation that this status is about.")
    url: str | None = Field(None, description="The model's HTTP address inside the cluster.")
    replicas: int = Field(0, description="Pods of all revisions.")
    ready_replicas: int = Field(0, description="Ready pods that take traffic.")
    selector: str | None = Field(None, description="The pods' label selector, for autoscalers.")
    serving_revision: str | None = Field(None, description="The revision that takes traffic.")
    target_revision: str | None = Field(None, description="The revision that spec describes.")
    conditions: list[Condition] = Field([], description="The model's state, as kstatus reads it.")
