from datetime import timedelta

import pytest

from orchestrator.market.provider import BOOT_FAILED, Fault, ProviderError
from orchestrator.store.records import EndReason
from tests.support.world import OFFERS, Crash, World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.look()
    world.beat()
    return world


def told(run):
    return " ".join(str(event) for event in run.events)


def cancel(world, how="after_saving"):
    world.database.update("run", lambda run: run.but(cancel=how))
    return world.look()


def test_a_run_starts_on_the_cheapest_offer_and_ends_with_its_result_delivered(world):
    assert world.run.attempts[0].offer == OFFERS[0]
    world.live(30, beating=True)
    world.end(EndReason.SUCCEEDED)
    run = world.look()
    assert (run.state, run.settled, run.delivered) == ("succeeded", True, True)
    assert (world.folder / "out" / "adapter_model.safetensors").read_text() == "step 100"
    assert run.usd(world.now + timedelta(days=1)) == pytest.approx(0.10)
    assert world.store.control().current is None


def test_a_lost_machine_is_replaced_in_another_pool_from_the_newest_checkpoint(world):
    world.save(10)
    world.save(20)
    world.beat(step=27)
    world.vanish()
    world.look()
    world.beat()
    first, second = world.look().attempts
    assert (first.end_reason, first.last_step, first.rental.cleanup) == ("preempted", 27, "confirmed")
    assert second.offer.region == "south"
    assert [ref.step for ref in world.store.control().current.resume] == [20, 10]
    assert "7 steps must be done again" in told(world.run)


def test_a_pool_is_used_again_once_it_has_cooled_down(world):
    for step in (10, 20):
        world.live(20, beating=True)
        world.save(step)
        world.end(EndReason.PREEMPTED)
        world.look()
    assert [attempt.offer.region for attempt in world.run.attempts] == ["north", "south", "north"]


@pytest.mark.parametrize("reason", [EndReason.USER_ERROR, EndReason.DIVERGED, EndReason.DISK_FULL])
def test_a_training_error_fails_once(world, reason):
    world.end(reason, "ValueError: the real error")
    run = world.live(10)
    assert (run.state, run.message, len(world.cloud.requests)) == ("failed", "ValueError: the real error", 1)


@pytest.mark.parametrize("trouble", [Crash(), ProviderError(Fault.TRANSIENT, "the reply was lost")])
def test_a_launch_that_was_never_recorded_is_adopted_not_repeated(tmp_path, trouble):
    world = World(tmp_path)
    world.cloud.after_launch = trouble
    try:
        world.look()
    except Crash:
        world.restart()
    run = world.live(1)
    assert (len(world.cloud.requests), len(run.attempts), run.attempts[0].rental.accepted) == (1, 1, True)


def test_a_launch_without_a_reply_is_not_sent_again_while_its_machine_may_yet_show_up(tmp_path):
    world = World(tmp_path)
    world.cloud.after_launch, world.cloud.visible = ProviderError(Fault.TRANSIENT, "the reply was lost"), False
    world.look()
    world.live(0.5)
    world.cloud.visible = True
    assert (world.live(2).attempts[0].rental.accepted, len(world.cloud.requests)) == (True, 1)


def test_a_heartbeat_outweighs_a_list_that_lacks_the_machine(world):
    world.cloud.visible = False
    assert len(world.live(30, beating=True).attempts) == 1


def test_one_list_that_lacks_a_booting_machine_does_not_end_it(tmp_path):
    world = World(tmp_path)
    for visible in (True, False, True, False, True):
        world.cloud.visible = visible
        assert len(world.live(0.5).attempts) == 1


def test_a_success_is_not_overruled_by_a_controller_that_wakes_after_the_time_limit_with_no_network(world):
    world.end(EndReason.SUCCEEDED)
    world.now += timedelta(hours=14)
    world.cloud.reachable = False
    (world.folder / "store").rename(world.folder / "away")
    world.live(2)
    world.cloud.reachable = True
    (world.folder / "away").rename(world.folder / "store")
    assert (world.live(1).state, world.run.delivered, world.run.usd(world.now)) == ("succeeded", True, 0)


def test_a_provider_that_is_down_is_waited_for_without_an_attempt(tmp_path):
    world = World(tmp_path)
    world.cloud.reachable = False
    assert (world.live(10).attempts, "Waiting for cloud to answer" in world.run.message) == ((), True)
    world.cloud.reachable = True
    assert world.live(0.5).current.number == 1


def test_a_provider_that_goes_down_at_launch_costs_nothing_and_is_asked_again_later(tmp_path):
    world = World(tmp_path, limits={"budget": 1})
    world.cloud.refusals = {OFFERS[0].id: Fault.TRANSIENT}
    world.look()
    world.cloud.reachable = False
    (given_up,) = world.live(10).attempts
    assert (given_up.end_reason, given_up.usd(world.now), given_up.rental.cleanup) == (
        "never_started",
        0,
        "terminating",
    )
    world.cloud.reachable, world.cloud.refusals = True, {}
    assert (world.live(6).current.number, world.run.attempts[0].rental.cleanup) == (2, "confirmed")


def test_refusals_for_quota_do_not_walk_a_run_up_to_a_far_dearer_offer(tmp_path):
    world = World(tmp_path)
    world.cloud.refusals = {offer.id: Fault.QUOTA for offer in OFFERS if offer.market == "spot"}
    assert (world.look().state, world.cloud.requests, "limits.budget" in world.run.message) == ("stopped", [], True)


def test_a_run_that_is_never_given_a_machine_stops_in_the_end(tmp_path):
    world = World(tmp_path, resources={"regions": "south"})
    world.cloud.refusals = dict.fromkeys((offer.id for offer in OFFERS), Fault.NO_CAPACITY)
    assert (world.live(50).state, world.live(20).state) == ("running", "stopped")


def test_a_queue_that_does_not_move_is_given_up_at_no_cost(tmp_path):
    world = World(tmp_path)
    world.cloud.state = "queued"
    first, second = world.live(11).attempts
    assert (first.end_reason, first.usd(world.now), list(world.cloud.running)) == (
        "never_started",
        0,
        [second.rental.name],
    )
    assert second.offer != first.offer


def test_a_boot_that_keeps_failing_stops_the_run_with_its_log(tmp_path):
    world = World(tmp_path, {"A_TOKEN": "planted-secret"})
    world.cloud.console = f"no space for planted-secret\n{BOOT_FAILED} with status 1"
    run = world.live(2)
    assert (run.state, len(run.attempts), world.cloud.running) == ("stopped", 3, {})
    assert "no space for ***" in run.message


def test_a_machine_without_a_budget_still_has_a_time_limit(world):
    assert world.cloud.requests[0].ends_at - world.run.created_at == timedelta(hours=12, minutes=1)


def test_far_dearer_offers_are_tried_only_within_a_limit_of_the_users(tmp_path):
    for name, limits, market in (("none", {}, None), ("budget", {"budget": 5}, "on_demand")):
        (tmp_path / name).mkdir()
        world = World(tmp_path / name, limits=limits)
        world.cloud.refusals = {offer.id: Fault.NO_CAPACITY for offer in OFFERS if offer.market == "spot"}
        assert (world.look().current and world.run.current.offer.market) == market


def test_a_run_that_finished_unwatched_is_billed_only_until_then(world):
    world.now += timedelta(hours=1)
    world.end(EndReason.SUCCEEDED)
    world.now += timedelta(hours=9)
    world.restart()
    run = world.look()
    assert (run.state, len(run.attempts), run.usd(world.now)) == ("succeeded", 1, pytest.approx(0.20))


def test_a_machine_that_cannot_be_deleted_keeps_costing_and_does_not_change_the_verdict(world):
    world.cloud.deletes_work = False
    world.end(EndReason.SUCCEEDED)
    run = world.live(30)
    assert (run.state, run.attempts[0].rental.cleanup, run.settled) == ("succeeded", "terminating", False)
    assert run.usd(world.now) == pytest.approx(0.10)
    world.cloud.deletes_work = True
    assert world.live(2).settled
    assert not world.cloud.running


def test_a_healthy_machine_is_kept_while_its_provider_cannot_be_reached(world):
    world.cloud.reachable = False
    assert len(world.live(60, beating=True).attempts) == 1
    assert "can't be reached" in world.run.message
    world.cloud.reachable = True
    assert world.live(1, beating=True).message == ""


def test_an_unreachable_store_is_never_taken_for_an_empty_one(world):
    world.save(10)
    world.look()
    world.vanish()
    (world.folder / "store").rename(world.folder / "away")
    assert len(world.live(60).attempts) == 1
    (world.folder / "away").rename(world.folder / "store")
    assert world.live(1).attempts[1].resumed_from == 10


def test_a_silent_machine_is_deleted_and_replaced(world):
    first, second = world.live(7).attempts
    assert (first.end_reason, list(world.cloud.running)) == ("preempted", [second.rental.name])


def test_silence_while_this_computer_slept_proves_nothing(world):
    world.look()
    world.now += timedelta(hours=8)
    assert world.look().current.number == 1


def test_three_attempts_without_a_checkpoint_move_the_run_to_on_demand(world):
    for _ in range(3):
        world.end(EndReason.PREEMPTED)
        world.look()
    assert [attempt.offer.market for attempt in world.run.attempts] == ["spot"] * 3 + ["on_demand"]


@pytest.mark.parametrize(
    ("keys", "attempts", "said"),
    [
        ({"resources": {"market": "spot"}}, 3, "without a new checkpoint"),
        ({"limits": {"max_attempts": 2}}, 2, "max_attempts"),
    ],
)
def test_a_run_that_keeps_losing_machines_stops_and_says_why(tmp_path, keys, attempts, said):
    world = World(tmp_path, **keys)
    while not world.look().at_rest:
        world.end(EndReason.PREEMPTED)
    assert (world.run.state, len(world.run.attempts)) == ("stopped", attempts)
    assert said in world.run.message


def test_each_attempt_is_allowed_only_what_is_left_of_the_budget(tmp_path):
    world = World(tmp_path, limits={"budget": 0.5})
    world.look()
    world.live(60, beating=True)
    world.end(EndReason.PREEMPTED)
    allowance = world.look().current.assignment.allowance
    assert allowance.usd == pytest.approx(0.30)
    assert (world.cloud.requests[-1].ends_at - world.now).total_seconds() == pytest.approx(3600)
    run = world.live(62, beating=True)
    assert (run.state, run.attempts[-1].end_reason, world.cloud.running) == ("stopped", "budget", {})


def test_a_sold_out_offer_is_passed_over_and_costs_nothing(tmp_path):
    world = World(tmp_path, limits={"max_attempts": 1})
    world.cloud.refusals = {OFFERS[0].id: Fault.NO_CAPACITY}
    refused, started = world.live(1).attempts
    assert (refused.end_reason, refused.usd(world.now), started.offer.id) == ("never_started", 0, OFFERS[1].id)


def test_a_run_waits_while_everything_is_sold_out(tmp_path):
    world = World(tmp_path)
    world.cloud.refusals = dict.fromkeys((offer.id for offer in OFFERS), Fault.NO_CAPACITY)
    assert "Waiting for capacity" in world.look().message
    world.cloud.refusals = {}
    assert world.live(3).current.offer.id == OFFERS[0].id


def test_bad_credentials_stop_the_run_after_one_call(tmp_path):
    world = World(tmp_path)
    world.cloud.refusals = {OFFERS[0].id: Fault.CREDENTIALS}
    run = world.look()
    assert (run.state, len(run.attempts), "credentials" in run.message) == ("stopped", 1, True)


def test_a_cancel_lets_the_machine_save_first(world):
    assert cancel(world).state == "running"
    assert world.store.control().cancel
    world.end(EndReason.CANCELLED)
    assert world.look().state == "cancelled"


def test_a_cancel_is_said_again_until_the_store_takes_it(world):
    world.look()
    (world.folder / "store").rename(world.folder / "away")
    cancel(world)
    (world.folder / "away").rename(world.folder / "store")
    world.live(0.5)
    assert world.store.control().cancel


def test_a_machine_that_ignores_a_cancel_is_deleted(world):
    cancel(world)
    assert (world.live(12, beating=True).state, world.cloud.running) == ("cancelled", {})


def test_cancel_now_works_without_the_store(world):
    (world.folder / "store").rename(world.folder / "away")
    assert (cancel(world, "now").state, world.cloud.running) == ("cancelled", {})


def test_a_resumed_run_is_not_judged_by_its_earlier_ending(world):
    world.save(10)
    world.end(EndReason.USER_ERROR)
    world.look()
    world.database.update("run", lambda run: run.resumed(run.workload, run.output_dir, run.providers, world.now))
    assert (world.look().state, world.run.current.resumed_from) == ("running", 10)


def test_a_new_controller_waits_for_a_secret_and_never_stores_it(tmp_path):
    world = World(tmp_path, secrets=["API"])
    assert (world.look().attempts, "Waiting for API" in world.run.message) == ((), True)
    world.credentials.hear({"API": "planted-secret"})
    world.live(1)
    assert world.cloud.requests[0].secrets == {"API": "planted-secret"}
    world.end(EndReason.USER_ERROR, "401 for planted-secret")
    assert world.look().message == "401 for ***"
    assert b"planted" not in b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))


def test_a_busy_quota_is_waited_for_however_long_it_takes(tmp_path):
    world = World(tmp_path, resources={"regions": "south"})
    world.cloud.refusals = dict.fromkeys((offer.id for offer in OFFERS), Fault.BUSY)
    assert world.live(120).state == "running"
    world.cloud.refusals = {}
    assert (world.live(6).current.existed, world.run.usd(world.run.current.started_at)) == (True, 0)


@pytest.mark.parametrize(("limits", "attempts"), [({}, 16), ({"max_attempts": 10}, 10)])
def test_by_default_attempts_that_make_progress_do_not_count(tmp_path, limits, attempts):
    world = World(tmp_path, limits=limits)
    for step in range(1, 16):
        if not world.look().at_rest:
            world.save(step)
            world.end(EndReason.PREEMPTED)
    assert (len(world.look().attempts), world.run.at_rest) == (attempts, bool(limits))
