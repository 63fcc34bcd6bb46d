"""All that depends on the kind of device: random state, and getting numbers to the host without a wait."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Number = torch.Tensor | float
Numbers = dict[str, float]

HOST = torch.device("cpu")


def is_deferred(device: torch.device) -> bool:
    """Whether the device works on its own time, so that reading a value from it would make the host wait."""
    return device.type != "cpu"


def random_state(device: torch.device) -> list[torch.Tensor]:
    """A generator's state is kept on the host, so this doesn't wait."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_random_state(device: torch.device, state: Sequence[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


class Transfer:
    """Numbers on their way from a device."""

    def __init__(self, values: torch.Tensor) -> None:
        self._on_host = values.to("cpu", non_blocking=True)
        self._arrival = torch.Event(values.device)
        self._arrival.record(torch.accelerator.current_stream(values.device))

    def has_arrived(self) -> bool:
        return bool(self._arrival.query())

    def values(self) -> list[float]:
        self._arrival.synchronize()
        return self._on_host.tolist()


@dataclass
class _Parcel:
    numbers: Numbers
    transfers: list[tuple[list[str], Transfer]]
    receive: Callable[[Numbers], None]


class Post:
    """Hands numbers to their receivers in the order they were sent, each as soon as its device has worked it out."""

    def __init__(self) -> None:
        self._parcels: deque[_Parcel] = deque()

    def __len__(self) -> int:
        return len(self._parcels)

    def send(self, numbers: Mapping[str, Number], receive: Callable[[Numbers], None]) -> None:
        at_hand: Numbers = {}
        by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, value in numbers.items():
            if isinstance(value, torch.Tensor) and is_deferred(value.device):
                by_device.setdefault(value.device, {})[name] = value.reshape(()).float()
            else:
                at_hand[name] = float(value)
        transfers = [(list(own), Transfer(torch.stack(list(own.values())))) for own in by_device.values()]
        self._parcels.append(_Parcel(at_hand, transfers, receive))

    def deliver(self, wait: bool = False) -> None:
        while self._parcels and (wait or all(one.has_arrived() for _, one in self._parcels[0].transfers)):
            parcel = self._parcels.popleft()
            for names, transfer in parcel.transfers:
                parcel.numbers.update(zip(names, transfer.values(), strict=True))
            parcel.receive(parcel.numbers)
