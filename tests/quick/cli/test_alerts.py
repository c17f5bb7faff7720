"""When the guard raises the alarm, and when it says that the trouble is over."""

from screens import hung
from snapshots import judged, loader, rank, starved

from dltop.feed.alerts import Alerts
from dltop.snapshot.schema import Host

HUNG, SLOW, DEAD = hung(), judged(rank(starved())), judged(rank(status="died"))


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
