"""The interface between the training engine and a loss. The implementations are in train/objectives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel

from pangu_dialogue.train.data.batches import MicroBatch


class Objective(nn.Module, ABC):
    """A network together with its loss. This is the module that DeepSpeed wraps.

    A step's loss is the sum of `forward` divided by the sum of `count_terms`, both over all micro-batches of all
    ranks. So it does not depend on how the batch is split.
    """

    def __init__(self, network: PreTrainedModel) -> None:
        super().__init__()
        self.network = network

    @abstractmethod
    def forward(self, batch: MicroBatch) -> Tensor:
        """The summed loss, as a scalar. A batch with no supervised tokens must still run the network, and give 0."""

    def count_terms(self, batch: MicroBatch) -> int:
        """How many terms `forward` sums: by default, one for each supervised token."""
        return batch.supervised_tokens

    @contextmanager
    def plain_network(self) -> Iterator[PreTrainedModel]:
        """The network without any change made for training, to generate with or to save."""
        yield self.network
