"""Telling the user of skipped steps, and ending a run that can't recover."""

from collections.abc import Callable

from paceline.errors import PacelineError
from paceline.report.records import Position, Score
from paceline.train.precision import OverflowGuard

# float16 first gets the chance to halve its scale all the way down.
PATIENCE, SCALED_PATIENCE = 10, 30


class Health:
    """It sees the same figures on all ranks, so all stop together."""

    def __init__(self, guard: OverflowGuard, say: Callable[[str], None]) -> None:
        self._guard, self._say = guard, say
        self._told = int(guard.skipped)
        self._last_window = Score()

    def check(self, at: Position, window: Score) -> None:
        guard, self._last_window = self._guard, window
        if new := int(guard.skipped) - self._told:
            self._told += new
            steps = f"{new} step{'s' * (new > 1)}"
            if guard.scale is None:
                self._say(f"Epoch[{at.epoch}] Skipped {steps} with non-finite gradients")
            else:
                self._say(
                    f"Epoch[{at.epoch}] Overflow: skipped {steps}; loss scale dropped to {guard.scale:.0f}"
                )
        if guard.skipped_in_a_row >= (PATIENCE if guard.scale is None else SCALED_PATIENCE):
            raise self._stuck(at)

    def check_end(self, at: Position, validation: Score | None) -> None:
        """A short run can end before the patience does."""
        if self._last_window.non_finite and self._guard.skipped_in_a_row >= min(2, at.step):
            raise self._stuck(at)
        if validation and validation.non_finite:
            raise self._diverged(f"the final loss is non-finite on {validation.non_finite} validation images")

    def _stuck(self, at: Position) -> PacelineError:
        steps = int(self._guard.skipped_in_a_row)
        return self._diverged(
            f"the loss or its gradient stayed non-finite for {steps} steps, up to step {at.step}"
        )

    def _diverged(self, finding: str) -> PacelineError:
        wider = ", or use --dtype bfloat16" if self._guard.scale is not None else ""
        return PacelineError(f"training diverged: {finding}. Lower --lr, or add --warmup-epochs{wider}.")
