import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

from pathlib import Path

import pytest
import torch

from tests.support import TOKENIZER, tiny_model


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("TRL_ZVP_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; set TRL_ZVP_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_model().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def problem_file(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("problem,answer\n" + "".join(f"What is {a}+1?,{a + 1}\n" for a in range(8)))
    return str(path)
