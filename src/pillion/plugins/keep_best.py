"""Keeps the checkpoints that earned the best scores."""

import math
from collections.abc import Mapping, Sequence

from pydantic import PositiveInt

from pillion.plugins.base import plugin
from pillion.plugins.view import RunView
from pillion.plugins.watcher import Mode, Name, Watcher
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention

Rank = tuple[float, int]
"""The lower the better. Of equal scores the earlier step wins, in whichever attempt it was saved."""


@plugin("keep_best")
class KeepBest(Watcher):
    """Keep the `k` best checkpoints by a score. It ranks against what is on disk, so a kill cannot lose one.

    `mode` is `"min"` or `"max"`, here and in `EarlyStopping`. The state is copied inside `run.score`, so a `best`
    checkpoint holds the weights that earned its score. It is written in the background. Scores that are not finite
    never rank, and of equal scores the earlier wins. Several `KeepBest` plugins share a checkpoint where they can, and
    the first decides what `at="best"` means.

    A `metric` that looks like a slip for a name that was seen raises at the next boundary, with a list of the names.
    Any other that never comes gets a warning, after 20 scores or at the end of the run. The same holds for
    `EarlyStopping` and `StopIf`.

    >>> plugin = KeepBest(metric="val/loss", mode="min", k=2)
    """

    metric: Name
    mode: Mode
    k: PositiveInt = 1

    def on_start(self, run: RunView) -> None:
        super().on_start(run)
        self._all = [each for each in run.plugins if isinstance(each, KeepBest)]

    def on_score(self, run: RunView, scores: Mapping[str, float]) -> None:
        super().on_score(run, scores)
        if self is not self._all[0]:  # the first saves for all, so that a score costs one checkpoint at most
            return
        claims = [
            {"order": order, "metric": each.metric, "mode": each.mode, "score": scores[each.metric]}
            for order, each in enumerate(self._all)
            if each.metric in scores and KeepBest._earns_a_place(each, run, scores[each.metric])
        ]
        if claims:
            run.save_best({"best": claims, "scored": "live"})

    def retain(self, policy: Retention, checkpoints: Sequence[CheckpointInfo]) -> None:
        """A checkpoint stays for as long as one of its claims holds, or is on a metric that no plugin ranks now."""
        ranking, ranked = self._ranking(checkpoints), [(each.metric, each.mode) for each in self._all]
        policy.pinned.update(each.name for _, each in ranking[: self.k])
        policy.outranked.update(
            each.name
            for _, each in ranking[self.k :]
            if all((claim["metric"], claim["mode"]) in ranked for claim in each.labels["best"])
        )

    def _earns_a_place(self, run: RunView, score: float) -> bool:
        if not math.isfinite(score):
            return False
        rank, ranks = self._rank(score, run.stamp), [rank for rank, _ in self._ranking(run.checkpoints())]
        # After a resume, a score comes again whose checkpoint is there already.
        return rank not in ranks and sum(other < rank for other in ranks) < self.k

    def _ranking(self, checkpoints: Sequence[CheckpointInfo]) -> list[tuple[Rank, CheckpointInfo]]:
        ranks = {
            each: self._rank(claim["score"], each.step)
            for each in checkpoints
            for claim in each.labels.get("best", ())
            if each.kind == "best" and (claim["metric"], claim["mode"]) == (self.metric, self.mode)
        }
        return sorted(((rank, each) for each, rank in ranks.items()), key=lambda pair: pair[0])

    def _rank(self, score: float, step: int) -> Rank:
        return (score if self.mode == "min" else -score), step
