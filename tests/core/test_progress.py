import logging

from offline_udrl.core import progress


def test_remaining_time_is_logged_once_from_the_rate_after_startup(monkeypatch):
    messages, estimate = [], progress.RemainingTimeLog()
    monkeypatch.setattr(
        logging.getLogger(progress.__name__), "info", lambda text, *values: messages.append(text % values)
    )
    for now, fraction in ((0, 0), (100, 0), (110, 0.01), (120, 0.02), (150, 0.05), (200, 0.1)):
        monkeypatch.setattr(progress.time, "monotonic", lambda now=now: now)
        estimate.update(fraction)
    assert messages == ["at this rate, training will take about 16 more minutes"]
