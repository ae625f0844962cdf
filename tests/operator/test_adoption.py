"""Objects that `kubectl delete --cascade=orphan` left behind, and pods that nothing will stop."""

from datetime import timedelta

import pytest

from batchyard_operator.objects import DEPLOYMENT, MODEL, POD, SERVICE, controller, timestamp
from tests.operator.fakes import KEY, NOW, merged


def orphan(world) -> list:
    places = [place for place, item in world.api.items.items() if controller(item)]
    for place in places:
        world.api.patch(*place, {"metadata": {"ownerReferences": None}})
    return places


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_model_adopts_what_its_namesake_left_and_carries_on_from_it(serving, version):
    old, places = serving.selected, orphan(serving)
    deployment = serving.api.all(DEPLOYMENT)[0]
    serving.api.remove(MODEL, KEY.name)
    serving.apply(version=version, replicas=2)
    serving.reconcile()
    uid = serving.api.items[MODEL, KEY.name]["metadata"]["uid"]
    assert {controller(serving.api.items[place])["uid"] for place in places} == {uid}
    assert serving.api.all(DEPLOYMENT)[0]["spec"] == deployment["spec"]
    assert serving.status["servingRevision"] == old
    serving.settle()
    assert serving.ready["reason"] == "Serving"
    assert serving.revisions == {serving.status["targetRevision"]}


def test_nothing_is_adopted_by_a_model_whose_deletion_is_not_yet_known(serving):
    serving.api.patch(MODEL, KEY.name, {"metadata": {"deletionTimestamp": timestamp(NOW)}})
    serving.api.news.clear()
    orphan(serving)
    serving.reconcile()
    assert serving.api.writes == []


@pytest.mark.parametrize(
    "metadata",
    [
        {"name": "net-public"},
        {"labels": {"app.kubernetes.io/managed-by": None}},
        {"labels": {"batchyard.dev/model": "other"}},
        {"ownerReferences": [{"kind": "Other", "uid": "other", "controller": True}]},
    ],
    ids=["a copy", "not batchyard's", "another model's", "controlled"],
)
def test_what_only_looks_like_an_orphan_is_left_alone(serving, metadata):
    for name in ("net", f"net-{serving.selected}"):
        bare = merged(serving.api.items[SERVICE, name], {"metadata": {"ownerReferences": None}})
        theirs = serving.api.put(SERVICE, merged(bare, {"metadata": metadata}))
        serving.reconcile()
        assert serving.api.items[SERVICE, theirs["metadata"]["name"]] == theirs


def test_old_pods_count_as_draining_only_while_they_can_be_expected_to_stop(serving):
    pod = serving.api.all(POD)[0]
    serving.apply(version=2)
    serving.settle()
    serving.api.put(POD, pod)
    serving.reconcile()
    assert serving.ready["reason"] == "Draining"
    serving.now += timedelta(minutes=1)
    serving.reconcile()
    assert (serving.ready["reason"], serving.status["replicas"]) == ("Serving", 1)
