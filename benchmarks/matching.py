"""Time the matched average of three unrelated `paper` networks.

python -m benchmarks.matching
"""

import time

from fedpipeline.federation.strategies.alignment import merge
from fedpipeline.federation.strategies.channel_assignment import match
from fedpipeline.networks import SUMNet
from fedpipeline.training.bundle import Bundle


def main() -> None:
    networks = [Bundle.shipped("sumnet_fantom", "paper").network(seed) for seed in range(3)]
    assert isinstance(networks[0], SUMNet)
    layers, models = networks[0].layers, [network.state_dict() for network in networks]
    for grow in (False, True):
        started = time.perf_counter()
        merge(layers, dict(enumerate(models)), match(layers, models, grow=grow))
        print(f"{'growing' if grow else 'fixed width'}: {time.perf_counter() - started:.1f} s for three networks")


if __name__ == "__main__":
    main()
