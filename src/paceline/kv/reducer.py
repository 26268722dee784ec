"""Turns the gradients of mean losses, from any number of passes and ranks, into the mean over all samples."""

import functools
from collections.abc import Callable, Sequence

import torch

from paceline.kv.buckets import Bucket, make_buckets
from paceline.kv.courier import Courier
from paceline.kv.group import Group

NOT_THROUGH_MODEL = (
    "a backward pass didn't come through trainer.model, so its batch size is unknown. "
    "Call trainer.model(images), not the network itself, and add all terms into one loss."
)
CHANGED_IN_FLIGHT = (
    "a gradient was changed after it had been sent to the other workers. "
    "To clip or inspect gradients, call trainer.reduce_gradients() first."
)


class Reducer:
    """Buckets hold sums over samples. `exchange` replaces one by its sum over the ranks; None when alone.

    A bucket leaves during the backward pass that is expected to be the step's last. If another pass follows
    after all, the ranks agree on a second round.
    """

    def __init__(
        self,
        parameter_groups: Sequence[Sequence[torch.Tensor]],
        order: Sequence[torch.Tensor],
        group: Group,
        exchange: Callable[[Bucket], None] | None,
        loss_scale: torch.Tensor | None = None,
    ) -> None:
        self.expected_passes = 1
        # A rank's votes ride along with a step's exchange, and `verdicts` is then whether any rank cast each.
        self.votes: list[bool] = []
        self.verdicts: list[bool] = []
        self._parameters = parameters = list(order)
        self._parameter_groups = parameter_groups
        self._group = group
        self._exchange = exchange
        self._loss_scale = loss_scale
        self.courier = Courier(parameters[0].device) if exchange else None
        self._start_step()
        if exchange:
            for parameter in parameters:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    @functools.cached_property
    def buckets(self) -> list[Bucket]:
        """Made on first use: a process that is alone, with one pass per step, needs none."""
        return make_buckets(self._parameters, self._parameter_groups, self._group.size)

    @functools.cached_property
    def _slots(self) -> dict[int, tuple[Bucket, torch.Tensor]]:
        return {
            id(parameter): (bucket, view)
            for bucket in self.buckets
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True)
        }

    def _start_step(self) -> None:
        self._passes = self._samples = self._round_samples = self._pass_samples = self._sent = 0
        self._pass_id: int | None = None
        # By id: parameters with a gradient in this step, in this round, and (with its version) in this pass.
        self._used: set[int] = set()
        self._in_round: set[int] = set()
        self._in_pass: dict[int, int] = {}
        self._arrived: dict[int, int] = {}
        self._first_round: list[torch.Tensor] | None = None

    def note_backward(self, samples: int) -> None:
        """A backward pass has reached the output of a forward pass over so many samples."""
        pass_id = torch._C._current_graph_task_id()
        if pass_id != self._pass_id:
            if self._passes:
                self._close_pass()
            if self._sent:
                self._set_round_aside()
            self._passes, self._pass_id, self._pass_samples = self._passes + 1, pass_id, 0
        self._pass_samples += samples
        self._round_samples += samples
        self._samples += samples

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._passes or id(parameter) in self._in_pass:
            raise RuntimeError(NOT_THROUGH_MODEL)
        bucket = self._pack(parameter)
        if self._passes == self.expected_passes:
            self._arrived[bucket.number] = self._arrived.get(bucket.number, 0) + 1
            while self._arrived.get(self._sent) == len(self.buckets[self._sent % len(self.buckets)].views):
                self._send_next()

    @torch.no_grad()
    def _pack(self, parameter: torch.Tensor) -> Bucket:
        key, gradient = id(parameter), parameter.grad
        assert gradient is not None
        bucket, view = self._slots[key]
        if key in self._in_round:
            view.add_(gradient, alpha=self._pass_samples)
        else:
            torch.mul(gradient.to_dense(), self._pass_samples, out=view)
        self._in_round.add(key)
        self._used.add(key)
        self._in_pass[key] = gradient._version
        return bucket

    def _close_pass(self) -> None:
        for parameter in self._parameters:
            version = self._in_pass.get(id(parameter))
            if version is None and parameter.grad is not None:
                self._pack(parameter)
            elif version is not None and (parameter.grad is None or parameter.grad._version != version):
                raise RuntimeError(CHANGED_IN_FLIGHT)
            parameter.grad = None
        self._in_pass = {}

    def _send_next(self) -> None:
        bucket = self.buckets[self._sent]
        bucket.samples = self._round_samples
        self._sent += 1
        for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
            if id(parameter) not in self._in_round:
                view.zero_()
        if self._loss_scale is not None:
            # Before the exchange, so that what a codec carries over doesn't depend on the scale.
            bucket.flat.div_(self._loss_scale)
        if self.courier and self._exchange:
            self.courier.send(functools.partial(self._exchange, bucket))

    def _finish_round(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        while self._sent < len(self.buckets):
            self._send_next()
        if self.courier:
            self.courier.wait(meanwhile)

    def _set_round_aside(self) -> None:
        self._finish_round()
        self._first_round = [bucket.flat.clone() for bucket in self.buckets]
        self._in_round, self._arrived, self._sent, self._round_samples = set(), {}, 0, 0

    @torch.no_grad()
    def finish(self) -> list[torch.Tensor]:
        """Leave the mean in each used parameter's `grad`. Collective. Returns tensors that cover them all."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if gradients and not self._passes:
            raise RuntimeError(NOT_THROUGH_MODEL)
        self.verdicts = self.votes
        if self._exchange or self._passes > 1:
            gradients = self._finish_buckets()
        elif gradients and self._loss_scale is not None:
            torch._foreach_div_(gradients, self._loss_scale)
        self.expected_passes = max(1, self._passes)
        self._start_step()
        return gradients

    def _finish_buckets(self) -> list[torch.Tensor]:
        self._close_pass()
        # Counts are known on the host, so agreeing on them never waits for a GPU.
        used = [id(parameter) in self._used for parameter in self._parameters]
        tally = torch.tensor(
            [self._samples, self._first_round is not None, *used, *self.votes], dtype=torch.int32
        )
        self._finish_round(meanwhile=lambda: self._group.sum_(tally))
        samples, second_rounds, *counts = tally.tolist()
        users, self.verdicts = counts[: len(used)], list(map(bool, counts[len(used) :]))
        if second_rounds and self._first_round is None:
            self._set_round_aside()
            self._finish_round()
        flats = [bucket.flat for bucket in self.buckets]
        if self._first_round:
            torch._foreach_add_(flats, self._first_round)
        if not samples:
            return []
        torch._foreach_div_(flats, samples)
        for parameter, is_used in zip(self._parameters, users, strict=True):
            # As in a single process, a parameter that nobody used gets no update, not even decay.
            parameter.grad = self._slots[id(parameter)][1] if is_used else None
        return flats
