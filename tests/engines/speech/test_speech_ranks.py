"""Every rank of every layout gets the frames of one process, bit for bit."""

import numpy as np
import pytest
from support import forked, speech_ranks


@pytest.mark.parametrize(
    ("world", "layouts"),  # TP and PP; ranks left over are data-parallel. At TP 4, two ranks share a query group.
    [(2, [(2, 1), (1, 2)]), pytest.param(4, [(4, 1), (2, 2), (2, 1)], marks=pytest.mark.heavy)],
)
def test_layouts(speaker, tmp_path, world, layouts):
    expected = speech_ranks.run(speaker)
    assert len(expected["audio"]) > len(expected["streamed"]) > 0
    jobs = {layout: (world, speech_ranks.run, speaker, *layout) for layout in layouts}
    for layout, ranks in forked.run(tmp_path, jobs).items():
        for found in ranks:
            assert found["bits"] == expected["bits"], layout
            for name in ("audio", "streamed"):
                np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-5)
