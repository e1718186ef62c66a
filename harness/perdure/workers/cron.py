"""The ticks of a cron line in a time zone. A repeated local time ticks once, and a skipped one after the gap."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from perdure_checkpoint.codec import brief
from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.errors import check_name

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    """The library is given local times with no zone, since its own rules for a change of the clock vary by line."""

    def __init__(self, line: str, tz: str) -> None:
        check_name("cron", line)
        check_name("tz", tz)
        self._line = _SHORTHANDS.get(line.strip().lower(), line)
        try:
            CronSim(self._line, datetime.min)
        except CronSimError as error:
            raise InvalidInput(
                f"{brief(line)} is no cron line: {str(error).lower()}. Give the minute, hour, day of the month, month "
                'and day of the week, as in "30 2 * * mon-fri".'
            ) from None
        try:
            self._zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            hint = did_you_mean(tz, available_timezones())
            advice = hint if hint.startswith("Did") else 'Use a name such as "Europe/Paris" or "UTC".'
            raise InvalidInput(f"There is no time zone {brief(tz)}. {advice}") from None

    def after(self, moment: float) -> float | None:
        """The next tick, or None if there is none for fifty years."""
        ticks = map(self._moment, CronSim(self._line, self._local(moment)))
        return next((tick for tick in ticks if tick > moment), None)

    def latest(self, due: float, now: float) -> float:
        """The last tick up to `now`, given that `due` is one of them."""
        earlier = map(self._moment, CronSim(self._line, self._local(now), reverse=True))
        tick = max(due, next((tick for tick in earlier if tick <= now), due))
        # While an hour repeats, later local times have passed already.
        while (following := self.after(tick)) is not None and following <= now:
            tick = following
        return tick

    def _local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, self._zone).replace(tzinfo=None, fold=0)

    def _moment(self, local: datetime) -> float:
        while self._local(moment := local.replace(tzinfo=self._zone, fold=0).timestamp()) != local:
            local = local.replace(second=0) + timedelta(minutes=1)
        return moment
