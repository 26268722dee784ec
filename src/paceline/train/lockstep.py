"""Synchronous training: all ranks take each step together."""

import itertools

from torch.nn.utils import clip_grad_norm_

from paceline.data.order import cut
from paceline.report.records import Window
from paceline.train.loop import Loop


class Lockstep(Loop):
    def train_stretch(self) -> None:
        config, cursor, reducer = self.config, self.cursor, self.trainer.reducer
        spans = itertools.islice(self.plan.shares.training(config.num_examples), cursor.batch, None)
        batches, to_load = itertools.tee(list(self.plan.passes(span)) for span in spans)
        loaded = self.inputs.training(cursor.epoch, itertools.chain.from_iterable(to_load))
        ends = [end for end in cut(self.per_epoch, self.schedule.batches_per_update) if end > cursor.batch]
        for end in ends:
            update = list(itertools.islice(batches, end - cursor.batch))
            reducer.expected_passes = sum(map(len, update))
            for passes in update:
                cursor.batch += 1
                for span in passes:
                    self.accumulate(*next(loaded), span)
                if cursor.batch == end:
                    self.set_rate()
                    reducer.votes = [bool(self.wants_to_stop()) or self.keeping.is_due()]
                    if config.clip_grad:
                        self.trainer.reduce_gradients()
                        clip_grad_norm_(self.trainer.net.parameters(), config.clip_grad)
                    self.trainer.step()
                    cursor.step += 1
                self.note_batch()
                if cursor.batch % config.disp_batches == 0 or cursor.batch == self.per_epoch:
                    self.book_all()
                    self.report()
                    self.collect_damage("train")
            if any(reducer.verdicts) or cursor.is_at_end(config):
                break
        if self.ledger.outcome.at.step != cursor.step:
            self.book_all()

    def book_all(self) -> None:
        self.book([Window.from_json(value) for value in self.group.gather(self.take_window().to_json())])
