"""Asynchronous training: each rank draws the next batch when it is ready, and waits for no other."""

import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Iterator

import torch.distributed as dist

from paceline.kv.engines import AsyncEngine
from paceline.kv.group import reaching_peers
from paceline.report.records import Window
from paceline.train.loop import Loop

# One shared counter holds the positions drawn, above them the draws, and above those the calls for a pause.
DRAW, PAUSE = 2**32, 2**52
# How often a rank posts its totals for the others' reports.
POST_S = 0.25


class Freerun(Loop):
    @functools.cached_property
    def board(self) -> dist.Store:
        return self.group.open_store() if self.group.store else dist.HashStore()

    def train_stretch(self) -> None:
        config, cursor, size = self.config, self.cursor, self.group.size
        self.desk = dist.PrefixStore(f"{cursor.epoch}/{cursor.step}", self.board)
        self.first_step, self.booked = cursor.step, [Window()] * size
        total, updates, reached, posted_at = Window(), 0, cursor.offset, 0.0
        self.post(total, updates)
        self.group.barrier()

        drawn, to_load = itertools.tee(self.draw(cursor.offset))
        for (images, labels), span in zip(self.inputs.training(cursor.epoch, to_load), drawn, strict=False):
            reached = span.stop
            cursor.batch = self.batch_at(reached)
            # Each push is a part of a global batch, and moves the weights by that part of a synchronous step.
            self.set_rate((span.stop - span.start) / self.plan.shares.global_batch_size)
            self.accumulate(images, labels, span)
            self.trainer.step()
            updates += 1
            self.note_batch()
            is_reporting = updates % config.disp_batches == 0
            if is_reporting or time.monotonic() > posted_at + POST_S:
                total, posted_at = total + self.take_window(), time.monotonic()
                self.post(total, updates)
            if is_reporting:
                self.book_posts(total)
                self.report()

        self.post(total := total + self.take_window(), updates)
        # A rank that is done early has stopped its clock, but the stretch lasts until all are.
        cursor.offset = max(self.group.gather(reached))
        cursor.batch = self.batch_at(cursor.offset)
        self.book_posts(total + self.take_window())
        if cursor.batch == self.per_epoch:
            self.tell_staleness()

    def batch_at(self, position: int) -> int:
        if position == self.config.num_examples:
            return self.per_epoch
        return min(self.per_epoch - 1, -(-position // self.plan.shares.global_batch_size))

    def draw(self, start: int) -> Iterator[slice]:
        config, count = self.config, self.plan.room.device_batch_sizes[self.group.rank]
        # The counter has room for a million draws; the next stretch takes over from there.
        allowed = PAUSE // DRAW // 2
        if config.max_steps:
            allowed = min(allowed, config.max_steps - (self.first_step - self.cursor.first_step))
        for turn in itertools.count():
            # A first draw is always made, so that a stretch never ends without progress.
            pauses = turn and (self.wants_to_stop() or self.keeping.is_due())
            with reaching_peers():
                ticket = self.desk.add("tickets", PAUSE if pauses else DRAW + count)
            # Only the first to call a pause leaves its mark, or many ranks would overflow the counter.
            if ticket >= PAUSE:
                if pauses and ticket >= 2 * PAUSE:
                    self.desk.add("tickets", -PAUSE)
                return
            draws, end = divmod(ticket, DRAW)
            if draws > allowed or start + end - count >= config.num_examples:
                return
            yield slice(start + end - count, min(start + end, config.num_examples))

    def post(self, total: Window, updates: int) -> None:
        with reaching_peers():
            self.desk.set(f"total/{self.group.rank}", json.dumps([total.to_json(), updates]))
            # Setting has no reply. This has, and so the value is there when it returns.
            self.desk.check([f"total/{self.group.rank}"])

    def book_posts(self, own_total: Window) -> None:
        """Book what all ranks have posted since the last call, over this rank's own stretch of time."""
        with reaching_peers():
            posts = list(map(json.loads, self.desk.multi_get([f"total/{r}" for r in range(self.group.size)])))
        totals = [
            dataclasses.replace(Window.from_json(total), seconds=own_total.seconds) for total, _ in posts
        ]
        self.cursor.step = self.first_step + sum(updates for _, updates in posts)
        self.book([now - before for now, before in zip(totals, self.booked, strict=True)])
        self.booked = totals

    def tell_staleness(self) -> None:
        assert isinstance(self.trainer.engine, AsyncEngine)
        ranks = self.group.gather(self.trainer.engine.take_staleness())
        pushes, total, dropped = (
            sum(rank[name] for rank in ranks) for name in ("pushes", "total", "dropped")
        )
        self.reporter.staleness(
            self.ledger.outcome.at,
            mean=total / max(1, pushes),
            worst=max(rank["worst"] for rank in ranks),
            limit=self.trainer.engine.max_staleness,
            dropped=dropped / max(1, pushes + dropped),
        )
