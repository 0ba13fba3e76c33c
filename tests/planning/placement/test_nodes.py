import pytest

import orchestrator
from orchestrator.market.settings import save_provider_settings
from orchestrator.planning.placement.rank import rank
from tests.support.jobs import offer_of, workload_of, write_job


def cluster_of(usd_per_hour=2.0, **terms):
    return offer_of("H100-SXM", usd_per_hour, **{"most_nodes": None, "market": "on_demand", **terms})


def ranked(*offers, nodes=2, **keys):
    return rank(workload_of(resources={"nodes": nodes}, **keys), offers)


def ledger_of(folder, *settings):
    return orchestrator.plan(write_job(folder, "train: {steps: 10, batch_size: 16}"), settings).ledger


def test_prices_and_limits_are_for_the_whole_cluster():
    (best,) = ranked(cluster_of(), nodes=4).candidates
    assert (best.nodes, best.gpus_used, best.usd_per_hour) == (4, 4, 8)
    assert best.usd_to_finish >= 8 * best.hours
    (rejected,) = ranked(cluster_of(), limits={"max_hourly": 3}).rejected
    assert rejected.key == "limits.max_hourly"


@pytest.mark.parametrize(("most", "reason"), [(1, "one machine at a time"), (2, "it has 2 nodes")])
def test_an_offer_with_too_few_nodes_is_rejected_with_the_reason(most, reason):
    made = ranked(cluster_of(1, most_nodes=most, instance="few"), cluster_of(), nodes=4)
    assert [offer.usd_per_hour for offer in made.candidates] == [8]
    (rejected,) = made.rejected
    assert (rejected.key, reason in rejected.reason) == ("resources.nodes", True)


def test_a_slow_network_costs_time_only_between_nodes():
    def step_s(nodes, gbit_s):
        return ranked(cluster_of(network_gbit_s=gbit_s), nodes=nodes).candidates[0].step_s

    assert step_s(1, 1) == step_s(1, 400)
    assert step_s(2, None) == step_s(2, 10)
    assert step_s(2, 1) - step_s(2, 2) == pytest.approx(2 * (step_s(2, 2) - step_s(2, 4)), rel=0.05)
    assert step_s(2, 1) > step_s(2, 400)


def test_the_ledger_says_what_a_node_sends(tmp_path):
    def sent_gib(*settings):
        return ledger_of(tmp_path, "tuning=full", *settings).network_gib

    assert sent_gib() == 0
    # In a ring of two, each sends all fp32 gradients once.
    gradients_gib = 4 * workload_of().shape.parameters / 2**30
    assert sent_gib("resources.nodes=2", "resources.parallel=ddp") == pytest.approx(gradients_gib, rel=0.01)
    assert sent_gib("resources.nodes=4", "resources.parallel=ddp") == pytest.approx(1.5 * gradients_gib, rel=0.01)


def test_sharding_sends_the_weights_for_each_micro_batch(tmp_path):
    sharded = ("resources.nodes=2", "resources.parallel=fsdp")
    once, twice = (ledger_of(tmp_path, *sharded, f"train.micro_batch={size}").network_gib for size in (8, 4))
    assert twice == pytest.approx(2 * once, rel=0.01)
    assert once > ledger_of(tmp_path, "resources.nodes=2", "resources.parallel=ddp").network_gib


def test_a_plan_prices_the_users_own_cluster_and_says_that_the_network_is_assumed(tmp_path):
    machine = {"infra": "slurm/lab", "gpu": "H100", "nodes": 2, "usd_per_hour": 3}
    save_provider_settings("skypilot", {"clouds": ["slurm"], "machines": [machine]})
    made = orchestrator.plan(write_job(tmp_path, "resources: {nodes: 2, providers: skypilot}\ntrain: {steps: 10}"))
    assert [(offer.nodes, offer.usd_per_hour) for offer in made.candidates] == [(2, 6)]
    assert any("an assumed 10 Gbit/s" in note for note in made.notes)
