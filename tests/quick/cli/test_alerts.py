"""When the guard raises the alarm, and when it says that the trouble is over."""

from screens import hung
from snapshots import judged, loader, rank, starved

from dltop.diagnose.verdict import diagnose
from dltop.feed.alerts import Alerts
from dltop.snapshot.schema import Failure, Host

HUNG, SLOW, DEAD = diagnose(hung()._replace(hung_after_s=0)), judged(rank(starved())), judged(rank(status="died"))


def moving(batches):
    return judged(rank(loader(batches=batches)))


def events(on, after_s, *timed):
    alerts = Alerts(on.split(), after_s)
    return [(now, event.kind, event.state) for now, snapshot in timed for event in alerts.see(snapshot, now)]


def test_a_hang_that_ends_in_a_crash_is_one_incident():
    story = enumerate([moving(1), SLOW, moving(2), HUNG, HUNG, DEAD])
    assert events("hung crashed", 0, *story) == [(3, "alert", "hung"), (5, "changed", "crashed")]


def test_each_hang_has_its_alert_and_its_recovery():
    story = enumerate([HUNG, moving(501), HUNG, moving(600)])
    assert [kind for _, kind, _ in events("hung", 0, *story)] == ["alert", "recovered"] * 2


def test_a_grace_period_starts_anew_with_each_batch_and_does_not_outlast_the_job():
    assert events("hung", 60, (0, HUNG), (59, HUNG), (60, moving(501)), (61, HUNG), (120, HUNG)) == []
    assert events("hung", 60, (0, HUNG), (60, HUNG), (200, HUNG)) == [(60, "alert", "hung")]
    assert events("hung crashed", 60, (0, DEAD)) == [(0, "alert", "crashed")]


def test_a_job_that_is_always_slow_still_gets_an_alert_for_its_hang():
    story = (0, SLOW), (5, moving(1)), (10, SLOW), (11, HUNG), (99, HUNG), (100, SLOW)
    assert events("slow hung", 0, *story) == [(0, "alert", "slow"), (11, "alert", "hung")]


def test_a_code_picks_its_own_finding():
    assert events("worker-spinning", 0, (0, HUNG)) == []
    assert events("worker-blocked", 0, (0, HUNG)) == [(0, "alert", "hung")]


def test_a_verdict_that_wavers_or_a_lost_host_is_no_recovery():
    unheard = judged(rank(status="lost"))._replace(hosts=(Host("node", "lost"),))
    assert len(events("hung", 0, (0, HUNG), (1, moving(500)), (2, HUNG), (99, unheard), (100, HUNG))) == 1


def test_a_host_that_never_answers_hides_nothing_on_the_others():
    story = [(now, x._replace(hosts=(Host("dead", "lost"),))) for now, x in enumerate([HUNG, moving(501), HUNG])]
    assert [kind for _, kind, _ in events("hung", 0, *story)] == ["alert", "recovered", "alert"]


def test_time_out_of_sight_does_not_count_towards_an_alert():
    unheard = judged(rank(status="lost"))._replace(hosts=(Host("node", "lost"),))
    assert events("hung", 1200, (0, HUNG), (600, unheard), (1300, HUNG)) == []


def test_each_trial_of_a_sweep_has_its_own_incident_and_a_dead_one_never_recovers():
    dead, (stuck,) = rank(status="died")._replace(pid=7, ending=Failure("died", 0, exit_code=1)), HUNG.ranks
    going = rank(loader(batches=501))
    hung = diagnose(judged(dead, stuck)._replace(hung_after_s=0))
    story = (0, judged(dead, going)), (1, hung), (2, judged(dead, going)), (99, judged(going))
    assert events("hung crashed", 0, *story) == [
        (0, "alert", "crashed"),
        (1, "alert", "hung"),
        (2, "recovered", "hung"),
    ]
