"""Draft heads, importance files and projectors are never taken for the model."""

import shutil

import pytest

from quantkit import Error
from quantkit.sources.gguf_choice import GGUFChoice
from quantkit.sources.resolve import resolve_model
from tests.convert.test_hub import GGUF_REPO, REPO, as_from_0_1_0, disconnect, hub, publish  # noqa: F401
from tests.convert.test_resolve import matrix_type, never

SIDECARS = [
    *(f"{kind}-m-Q4_0.gguf" for kind in ("mtp", "dflash", "eagle3", "DSpark", "imatrix", "mmproj")),
    "m-mmproj-Q4_0.gguf",
    "m-Q4_0.imatrix.gguf",
    "m-F16-imatrix.gguf",
    "imatrix_unsloth.gguf",
]
DOUBTFUL = ["m-Q4_0-MTP.gguf", "MTP/m-Q4_0.gguf", "m-DFlash-Q4_0.gguf"]


@pytest.mark.parametrize("name", [*SIDECARS, *DOUBTFUL, "Q4_0/mtp-m-00001-of-00001.gguf"])
def test_on_the_hub(name):
    choice = GGUFChoice(REPO, [name, "m-Q6_K.gguf"])
    assert (choice.models, choice.matching("Q4_0"), choice.matching("F16")) == (["m-Q6_K"], None, None)
    assert GGUFChoice(REPO, [name, "m.Q4_0.gguf"]).matching("Q4_0") == "m.Q4_0"


@pytest.mark.parametrize("model", ["m-MTP-Q4_0", "imatrix/m-Q4_0", "m-imatrix-Q4_0", "smtp-helper-Q4_0"])
def test_models_with_such_words_are_still_found(model):
    assert GGUFChoice(REPO, [f"{model}.gguf", *SIDECARS]).matching("Q4_0") == model


def test_a_doubtful_name_can_be_asked_for():
    assert GGUFChoice(REPO, ["m-Q4_0.gguf", "m-MTP-Q4_0.gguf"]).matching("mtp-Q4_0") == "m-MTP-Q4_0"


def test_in_a_folder(tmp_path):
    for name in SIDECARS:
        (tmp_path / name).touch()
    with pytest.raises(Error, match="has no model"):
        resolve_model(tmp_path)
    for name in ("m-Q4_0-MTP.gguf", "m-Q4_0.gguf"):
        (tmp_path / name).touch()
    assert resolve_model(tmp_path) == tmp_path / "m-Q4_0.gguf"
    assert resolve_model(tmp_path / SIDECARS[0]) == tmp_path / SIDECARS[0]


def test_a_draft_head_that_was_cached_as_the_model_is_replaced(hub, publish):  # noqa: F811
    head = publish("tiny-Q4_0.gguf", "F16")
    as_from_0_1_0(resolve_model(f"{GGUF_REPO}:Q4_0"))
    shutil.move(head, head.with_name("mtp-tiny-Q4_0.gguf"))
    with pytest.raises(Error, match="neither GGUF files nor"):
        resolve_model(f"{GGUF_REPO}:Q4_0")


@pytest.mark.parametrize("is_online", [True, False])
def test_a_good_older_entry_is_kept_and_asked_about_once(is_online, hub, disconnect, monkeypatch):  # noqa: F811
    as_from_0_1_0(path := resolve_model(REPO))
    if not is_online:
        disconnect()
    assert resolve_model(REPO, never) == path
    monkeypatch.delattr("quantkit.sources.hub.list_repository")
    assert matrix_type(resolve_model(REPO, never)) == "Q8_0"
