"""Every architecture has a checkpoint that is converted, and whose numbers are then checked."""

from quantkit.convert.checkpoint import Checkpoint
from quantkit.models import architectures
from tests.convert.families import FAMILIES, write_family
from tests.embed import test_nomic
from tests.torch import test_decoders, test_embeddings, test_mixtures


def test_every_architecture_has_a_case_of_conversion(tmp_path):
    # The tests of these tables assert that each key is the architecture of the file that is made.
    made = {name.removesuffix("-experts") for name in test_decoders.CHECKPOINTS}
    made |= {*test_mixtures.CHECKPOINTS, *test_nomic.CONFIGS, *test_embeddings.ARCHITECTURES.values()}
    made.add("spark2_5")  # in tests/convert/test_decoders.py, since transformers lacks it
    for name in FAMILIES:
        write_family(tmp_path / "model", name)
        made.add(Checkpoint(tmp_path / "model", "model").header().architecture)
    assert made == set(architectures())
