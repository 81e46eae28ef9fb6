"""The loop with real sites, under strategies that use what FedAvg does not."""

from dataclasses import replace

import pytest
import torch

from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.errors import RunError
from fedpipeline.federation.embedded import EmbeddedTransport
from fedpipeline.federation.messages import Request
from fedpipeline.federation.rounds import Rounds
from fedpipeline.federation.site import AbortedError, Site
from fedpipeline.federation.strategies.averaging import Alone, FedAvg, State
from fedpipeline.tasks import TISSUE
from fedpipeline.training.bundle import Bundle, without_copy
from fedpipeline.training.migration import ibsr_network
from tests.phantoms import make_site

pytestmark = pytest.mark.filterwarnings("ignore:executing the bundle config")
BUNDLES = {name: Bundle.shipped(name, "compact").having(steps=2, patch=32) for name in ("threshnet", "refiner")}
START = State(models={name: without_copy(bundle.network().state_dict()) for name, bundle in BUNDLES.items()})


@pytest.fixture
def loop(tmp_path):
    sites = {
        name: Site(
            name,
            BUNDLES,
            find_cohort(make_site(tmp_path / name, [seed]), TISSUE),
            seed=0,
            local_epochs=1,
            folder=tmp_path / name,
        )
        for seed, name in enumerate("ab")
    }
    return Rounds(transport=EmbeddedTransport(sites, threads=2), strategy=FedAvg(), sites=list(sites), rounds=2)


def finish(loop, **changes):
    return list(replace(loop, **changes).run(START))[-1]


def changed(before, after):
    return {key for key, value in before.items() if not torch.equal(value, after[key])}


def test_an_update_holds_only_trained_weights_and_the_refiner_follows_threshnet(loop):
    reply = loop.transport.exchange({"a": FedAvg().request(START, "a")}, deadline=None)["a"]
    assert {name: weights.keys() for name, weights in reply.models.items()} == {
        n: w.keys() for n, w in START.models.items()
    }
    assert not any(key.startswith("threshnet") for key in reply.models["refiner"])
    copy = loop.transport.sites["a"].trainers["refiner"].network.threshnet.state_dict()
    assert changed(copy, START.models["threshnet"])
    assert not changed(copy, reply.models["threshnet"])


def test_a_strategy_may_send_each_site_its_own_weights_and_freeze_layers(loop):
    class FreezeA(Alone):
        def request(self, state, site):
            return replace(super().request(state, site), frozen={"refiner": ["shared.0"]} if site == "a" else {})

    state, _ = finish(loop, strategy=FreezeA())
    at_a, at_b = (changed(START.models["refiner"], state.memory[site]["refiner"]) for site in "ab")
    assert at_b - at_a == {key for key in START.models["refiner"] if key.startswith("shared.0.")}


def test_sites_rebuild_their_networks_when_a_layer_grows(loop):
    widths = [16, 32, 48, 72]
    wider = without_copy(BUNDLES["refiner"].widened(widths).network().state_dict())

    class Grow(FedAvg):
        def aggregate(self, state, updates):
            state = super().aggregate(state, updates)
            return (
                state
                if state.round
                else replace(state, models=state.models | {"refiner": wider}, widths={"refiner": widths})
            )

    state, _ = finish(loop, strategy=Grow())
    assert state.models["refiner"]["head8.weight"].shape[1] == 72
    assert "head8.weight" in changed(wider, state.models["refiner"])


def test_a_round_may_end_with_an_exchange_of_batch_norm_statistics(loop):
    trained = []

    class Calibrate(FedAvg):
        def aggregate(self, state, updates):
            trained.append(super().aggregate(state, updates))
            return replace(trained[-1], pending=None if state.pending else "calibrate")

    state, history = finish(loop, strategy=Calibrate(), rounds=1)
    moved = changed(trained[0].models["refiner"], state.models["refiner"])
    assert {key.rpartition(".")[2] for key in moved} - {"num_batches_tracked"} == {"running_mean", "running_var"}
    assert history[0]["sites"]["a"]["bytes_up"] == 2 * sum(v.nbytes for m in START.models.values() for v in m.values())


def test_a_late_site_is_left_out_and_returns(loop):
    loop.validate(START)  # builds the sites, so that the deadline is about training alone
    slow = loop.transport.sites["b"]

    def stall_until_told_to_stop(share):
        slow.on_step = lambda share: None
        slow.aborted.wait()

    slow.on_step = stall_until_told_to_stop
    _, history = finish(loop, deadline=6, quorum=1)
    assert [(list(r["sites"]), r["absent"]) for r in history] == [
        (["a"], {"b": "it missed the deadline"}),
        (["a", "b"], {}),
    ]


def test_the_quorum_is_never_more_than_the_sites_and_is_enforced(loop):
    assert finish(loop, quorum=9, rounds=1)[0].round == 1
    loop.transport.sites["b"].on_step = lambda share: 1 / 0
    with pytest.raises(RunError, match=r"needs 2 of 2 sites \(b: it failed with ZeroDivisionError"):
        finish(loop, quorum=9)


@pytest.mark.parametrize(("losses", "played"), [([3, 1, 2, 1], 0), ([3, 2, 2, 1], 1)])
def test_patience_stops_a_run_whose_loss_no_longer_falls(loop, losses, played):
    history = [{"sites": {"a": {"samples": {"refiner": 1}, "training": {"refiner": {"loss": x}}}}} for x in losses]
    assert len(list(replace(loop, rounds=5, patience=2).run(replace(START, round=4), history))) == played


def test_a_validation_that_was_cut_short_leaves_no_stale_scores(tmp_path):
    cohort, bundle = find_cohort(make_site(tmp_path, [0, 1]), TISSUE), BUNDLES["threshnet"]
    site = Site("a", {"threshnet": bundle}, cohort, seed=0, local_epochs=1, folder=tmp_path / "state")
    trained = ibsr_network("threshnet").state_dict()

    def dice(factor):
        models = {"threshnet": {name: factor * value for name, value in trained.items()}}
        return site.answer(Request(action="evaluate", round=0, models=models)).scores["threshnet"]["dice_wm"]

    assert dice(1) > 0.5
    site.abort()
    with pytest.raises(AbortedError):
        dice(1)
    site.aborted.clear()
    assert dice(0) == 0
